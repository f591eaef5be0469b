"""The limits that both kinds of proxy put on a request, and the words in which they refuse it."""

MAX_HEADERS = 100
"""The most headers that a client may send. Those that proxies add do not count."""

HOPS_HEADER = "cdn-loop"
"""RFC 8586's header for finding loops. Unlike `Via`, it changes no server's behaviour."""
HOPS_VALUE = "towpath"
MAX_HOPS = 10
"""How often a request may be handed to a target. More than once is normal when one app calls
another and passes its headers on."""
LOOP_REFUSAL = (
    f"The request has passed {MAX_HOPS} proxies, so it is in a loop; "
    "check that none of the app's targets is a proxy's own address."
)
