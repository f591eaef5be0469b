"""An internal service. `GET /ITEM` answers with a price in cents."""


def application(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"%d" % (100 * len(environ["PATH_INFO"].strip("/")))]
