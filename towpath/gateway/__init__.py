"""The gateway: the process behind the one endpoint, `/v1`.

It checks a request's key, reads its body to find the model, hands it back to this node's proxy
with the app's name, and counts the tokens in the reply. It does not balance, queue or hold; the
proxy does. The agent starts it (`towpath.agent.gateway`), and the two share only the files that
`files.py` describes, so the gateway serves on while the agent is down.

`server.py` and `upstream.py` are the two kinds of connection, and `exchange.py` takes one request
from the first to the second.
"""
