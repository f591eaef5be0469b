"""Broadcast of versioned JSON documents over plain HTTP."""
