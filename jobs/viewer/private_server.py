"""A viser server on localhost that accepts only same-origin requests with its access token."""

import io
import secrets
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from http import HTTPStatus
from typing import Any
from unittest.mock import patch

import viser
from websockets.asyncio import server as websockets
from websockets.http11 import Request, Response

HOST = "127.0.0.1"
TOKEN_BYTE_COUNT = 24
FORBIDDEN_MESSAGE = "Open the complete URL that `gsvln view` printed.\n"

RequestHandler = Callable[[websockets.ServerConnection, Request], Response | None]


def start_private_server(port: int) -> tuple[viser.ViserServer, str]:
    """Start a server on `port`, or on the next free port, and return it with its URL.

    The access token is the URL's path, because viser's page opens its websocket at the path that it was loaded from.
    """
    token = secrets.token_urlsafe(TOKEN_BYTE_COUNT)
    original_serve = websockets.serve
    is_protected = False

    def serve_with_authorization(*arguments: Any, process_request: RequestHandler, **options: Any) -> Any:
        nonlocal is_protected
        is_protected = True
        return original_serve(
            *arguments, process_request=partial(_authorize_request, token, process_request), **options
        )

    # viser has no hook for authorization, and prints a URL without the token.
    with patch.object(websockets, "serve", serve_with_authorization), redirect_stdout(io.StringIO()):
        server = viser.ViserServer(HOST, port, "gsvln", verbose=False)
    if not is_protected:
        server.stop()
        raise RuntimeError(f"viser {viser.__version__} does not call websockets.serve, so its server is unprotected.")
    return server, f"http://{HOST}:{server.get_port()}/{token}/"


def _authorize_request(
    token: str, handle_request: RequestHandler, connection: websockets.ServerConnection, request: Request
) -> Response | None:
    """Respond with 403 unless `request` is same-origin and its path starts with `token`, which is then removed."""
    request_token, _, resource_path = request.path.removeprefix("/").partition("/")
    allowed_origins = [f"http://{host}" for host in request.headers.get_all("Host")]
    is_cross_origin = any(origin not in allowed_origins for origin in request.headers.get_all("Origin"))
    if is_cross_origin or not secrets.compare_digest(request_token.encode(errors="replace"), token.encode()):
        return connection.respond(HTTPStatus.FORBIDDEN, FORBIDDEN_MESSAGE)
    request.path = f"/{resource_path}"
    return handle_request(connection, request)
