"""The link to the controller: sends reports, follows feeds, and saves a copy on disk.

`membership` and `view` make decisions and do no I/O.
"""
