"""Serves the page and its data. A request names a run by number and a step by number, and never a path."""

import errno
import functools
import ipaddress
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from rollick.errors import InputError
from rollick.viewer.document import document, to_json
from rollick.viewer.run import Run, open_runs

PORT = 8470
_ROUTE = re.compile(
    r"/(\d{1,6})/(?:(summary|stamp)|(train|val)/(\d{1,12})(?:/(\d{1,9}))?|pictures/([0-9a-f]{64}))", re.ASCII
)


def answer(runs: Sequence[Run], path: str) -> tuple[str, bytes] | None:
    """A type and a body."""
    if path == "/":
        return "text/html; charset=utf-8", document({"runs": len(runs)})
    if not (route := _ROUTE.fullmatch(path)) or int(route[1]) >= len(runs):
        return None
    run, (_, about, kind, step, group, digest) = runs[int(route[1])], route.groups()
    if digest:
        return ("image/webp", picture) if (picture := run.picture(digest)) else None
    if about:
        found: Any = run.summary() if about == "summary" else run.stamp()
    elif group:
        found = next(run.tokens(kind, int(step), int(group)), (0, []))[1]
    else:
        found = list(run.episodes(kind, int(step)))
    return "application/json", to_json(found).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 60, True

    def __init__(self, runs: Sequence[Run], *arguments: Any) -> None:
        self._runs = runs
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def do_GET(self) -> None:
        # Any web page could point a name of its own at 127.0.0.1, and read the runs through that.
        is_local = re.fullmatch(r"(localhost|[\d.]+|\[[\da-f:]+\])(:\d+)?", self.headers.get("Host", "").lower())
        if not is_local and ipaddress.ip_address(self.server.socket.getsockname()[0]).is_loopback:  # type: ignore[attr-defined]
            return self.send_error(403, explain="Open it as localhost or 127.0.0.1, or start it with --host")
        try:
            found = answer(self._runs, self.path.partition("?")[0])
        except Exception as error:  # A damaged file must cost the page one answer, and no more.
            return self.send_error(500, explain=f"The run's files cannot be read: {error!r}")
        if not found:
            return self.send_error(404)
        self.send_response(200)
        fixed = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        for name, value in {"Content-Type": found[0], "Content-Length": str(len(found[1])), **fixed}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(found[1])

    def log_message(self, *_: Any) -> None:
        pass


def listen(runs: Sequence[Run], host: str, port: int | None) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        return Server((host, PORT if port is None else port), functools.partial(_Handler, runs))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return listen(runs, host, 0)
        raise InputError(f"Cannot listen on {host}: {error.strerror}. Choose another --host or --port.") from None


def serve(paths: Sequence[Path], host: str, port: int | None, say: Callable[[str], None]) -> None:
    with listen(open_runs(paths), host, port) as server, suppress(KeyboardInterrupt):
        say(
            f"Open http://{f'[{host}]' if ':' in host else host}:{server.server_port}/ in a browser. Ctrl-C stops this."
        )
        if not ipaddress.ip_address(server.socket.getsockname()[0]).is_loopback:
            say("Warning: it has no password, so anyone who can reach that address can read these runs.")
        server.serve_forever()
