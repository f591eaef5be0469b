"""What an app means: the form in which the controller stores it, and tells agents and clients.

Nothing here refuses a value or an unknown member, so whatever one release accepted is read by every
other. The rules for what users write are in `config/`. A default here is the meaning of a document
that lacks the member, so it never changes.
"""
