"""Keeping web pages and other users away from a Prefect server. Whoever calls its API can run commands here."""

import ipaddress
import os
from collections import deque
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ESTABLISHED = "01"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _owners(client_port: int, server_port: int) -> set[int]:
    """The user ids of the local sockets that are connected from the one port to the other. Linux lists them."""
    ends = (f":{client_port:04X}", f":{server_port:04X}")
    rows = (line.split() for table in _SOCKET_TABLES if table.exists() for line in table.read_text().splitlines())
    return {int(row[7]) for row in rows if (row[1][-5:], row[2][-5:]) == ends and row[3] == _ESTABLISHED}


class Guard:
    """CORS would only hide the answers from another site, after its requests had taken effect. Without a
    password the Host must be local too, since a site can point its own name at this machine."""

    def __init__(self, app: ASGIApp, has_password: bool) -> None:
        self.app, self.has_password = app, has_password
        self._own_connections: deque[object] = deque(maxlen=64)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not (objection := self._objection(scope)):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse(objection, 403)(scope, receive, send)

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return "Requests from other sites are refused."
        if self.has_password or (is_loopback(urlsplit(f"//{host}").hostname or "") and self._is_own(scope)):
            return None
        return "Only this server's own user may call it. Set PREFECT_SERVER_API_AUTH_STRING to admit others."

    def _is_own(self, scope: Scope) -> bool:
        # The server keeps one address object for each connection, whereas a port number may be used again.
        if not _SOCKET_TABLES[0].exists() or any(known is scope["client"] for known in self._own_connections):
            return True
        if not (owners := _owners(scope["client"][1], scope["server"][1])) or not owners <= {0, os.getuid()}:
            return False
        self._own_connections.append(scope["client"])
        return True
