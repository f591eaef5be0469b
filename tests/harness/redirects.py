"""What both kinds of proxy must make of a redirect.

The app that redirects has the route /docs. Other apps have /login, and /shop on site.test alone.
"""

from aiohttp import web

HOST = "site.test:8000"
RESTORED = {
    "/guide/": "/docs/guide/",
    "/": "/docs/",
    "/guide/?a=/login#b": "/docs/guide/?a=/login#b",
    "/docsify": "/docs/docsify",
    "/%1|$x": "/docs/%1|$x",
    "http://site.test:8000/guide/": "http://site.test:8000/docs/guide/",
    "https://SITE.test:8000?x": "https://SITE.test:8000/docs?x",
    "//site.test:8000/guide/": "//site.test:8000/docs/guide/",
}
KEPT = [
    *("/docs", "/docs/guide/", "/docs?x", "/login", "/login/x?y", "/shop/cart"),
    *("http://site.test:8000/login", "http://other.test/guide/", "http://site.test:9999/guide/"),
    *("//other.test/guide/", "guide/", "../guide/", "?page=2", "mailto:a@site.test"),
]
EXPECTED = RESTORED | {location: location for location in KEPT}


async def redirect_as_asked(request):
    status = int(request.headers.get("x-status", 301))
    return web.Response(status=status, headers={"location": request.headers["x-location"]})
