"""The rules by which a gRPC call that a replica refuses is retried on HAProxy 3.2 and later.

From 3.2.10 on, HAProxy writes a call to an HTTP/2 connection that is still being opened. If the
replica then refuses the connection, that counts as an empty response and not as a failure to
connect. So empty responses are retried, and Lua first ends each call that may have run. HAProxy
can only retry a call that had arrived whole, and that fits its buffer.
"""

# These belong in each backend, because HAProxy 3.2 does not run them from a defaults section.
RETRY_REFUSED_CALLS = "\n".join(
    [
        ".if version_atleast(3.2)",
        "    retry-on conn-failure empty-response",
        # The first rule waits for the reply's headers, or for the end of the try.
        "    tcp-response inspect-delay 24d",
        "    tcp-response content accept if { res.hdr_cnt ge 0 }",
        # The connection was never open, or the replica has said REFUSED_STREAM.
        "    tcp-response content accept if !{ bc_err -m found }",
        "    tcp-response content accept if { bc_err_name -m str EREFUSED } || { bs.rst_code 7 }",
        # HAProxy itself gave up, at a timeout or because the client left, and retries neither.
        "    tcp-response content accept if { term_events -m end ,E1,,} }",
        "    tcp-response content lua.fail_call",
        ".endif",
    ]
)
