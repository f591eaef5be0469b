"""A Starlette app that redirects to HTTPS, and answers 500 while the file `broken` exists."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.httpsredirect import HTTPSRedirectMiddleware
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

app = Starlette(
    routes=[
        Route(
            "/health/",
            lambda _: Response(status_code=500 if Path("broken").exists() else 200),
            methods=["GET", "POST"],
        ),
        Route("/login", lambda _: RedirectResponse("https://login.invalid/")),
    ],
    middleware=[Middleware(HTTPSRedirectMiddleware)],
)
