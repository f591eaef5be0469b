"""The test service for gunicorn. tests/real/test_web_servers.py describes it."""

import os
import time


def app(environ, start_response):
    start_response("200 OK", [("x-version", os.environ["VERSION"])])
    if environ["PATH_INFO"] == "/events":
        for number in range(5):
            yield b"data: %d\n\n" % number
            time.sleep(0.03)
    else:
        yield b"%d" % len(environ["wsgi.input"].read())
