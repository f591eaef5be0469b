"""The leader's state: stored records, their indexes and undo, and the agenda of work."""
