"""The link to the controller: reports go up, documents come down, and a copy is kept on disk.

`membership` and `view` make decisions and do no I/O.
"""
