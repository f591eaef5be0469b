"""Calls to providers, which the gateway makes itself.

`allowed` says which requests may go to one, `messages` what passes in each direction, and
`connections` keeps the connections and remembers which providers fail.
"""
