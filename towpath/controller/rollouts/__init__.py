"""Decides which revision an app runs, how fast it gets there, and whether a revision has failed."""
