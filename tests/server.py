"""A web server on the loopback interface that misbehaves on demand and records what it is asked.

with Server() as server:
    url = server.serve("/m.onnx", Reply(status=503), Reply(data, cut=100), data)
"""

import contextlib
import gzip
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.helpers import sha256

_TRICKLE_PAUSE = 0.02


@dataclass(frozen=True)
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    """Added to the usual ones, or in their place. None leaves one out."""
    ranges: bool = True
    framing: str = "length"
    """How the body's end is told: "length", "chunked" or "close"."""
    gzip: bool = False
    cut: int | None = None
    """Hang up after so many bytes of the body."""
    stall: int | None = None
    """Fall silent after so many bytes of the body; -1 is before the headers."""
    trickle: str = ""
    """Send "headers" or "body" a byte at a time, for ever."""
    endless: bool = False
    """Repeat the body for ever."""
    auth: str = ""
    """The Authorization header without which the answer is 401."""


def redirect(url, status=302, **headers):
    return Reply(status=status, headers={"Location": url, **headers})


@dataclass(frozen=True)
class Request:
    target: str
    """The path and the query, as they were sent. A proxy is sent the whole address."""
    path: str
    headers: dict


class Server:
    def __init__(self, tls=None):
        """`tls` is an ssl.SSLContext with the server's certificate."""
        self.requests = []
        self._replies = {}
        self._closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"

    def serve(self, path, *replies):
        """Answer `path` with each reply (or plain bytes) in turn, and then with the last for good. Returns its URL."""
        self._replies[path] = [reply if isinstance(reply, Reply) else Reply(reply) for reply in replies]
        return self.address + path

    def seen(self, path):
        return [request for request in self.requests if request.path == path]

    def ranges_asked(self, path):
        return [request.headers.get("Range") for request in self.seen(path)]

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()


@contextlib.contextmanager
def dead_address():
    """An address that refuses connections. Its port is held, so that nothing else can come to listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.owner = self.server.owner
        self.close_connection = True
        path = unquote(urlsplit(self.path).path)
        self.owner.requests.append(Request(self.path, path, dict(self.headers)))
        replies = self.owner._replies.get(path, [Reply(status=404)])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if reply.auth and self.headers["Authorization"] != reply.auth:
            reply = Reply(status=401)
        with contextlib.suppress(OSError):  # the client hung up
            self._answer(reply)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, reply):
        if reply.stall == -1:
            return self._stall()
        if reply.trickle == "headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            return self._repeat(b"x", _TRICKLE_PAUSE)
        status, headers, body = self._select(reply)
        if reply.framing == "chunked":
            headers["Transfer-Encoding"] = "chunked"
        elif reply.framing == "length" and not (reply.endless or reply.trickle):
            headers["Content-Length"] = len(body)
        self.send_response(status)
        for name, value in (headers | reply.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return None
        if reply.trickle or reply.endless:
            return self._repeat(b"x", _TRICKLE_PAUSE) if reply.trickle else self._repeat(body, 0)
        sent = body[: reply.stall if reply.cut is None else reply.cut]
        if reply.framing == "chunked":
            end = b"0\r\n\r\n" if sent == body else b""
            sent = (b"%x\r\n%b\r\n" % (len(sent), sent) if sent else b"") + end
        self.wfile.write(sent)
        return None if reply.stall is None else self._stall()

    def _select(self, reply):
        body = gzip.compress(reply.body, mtime=0) if reply.gzip else reply.body
        tag = f'"{sha256(body)[:16]}"'
        headers = {"Connection": "close", "ETag": tag, "Content-Encoding": "gzip" if reply.gzip else None}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if reply.status != 200 or not reply.ranges or not asked or self.headers["If-Range"] not in (None, tag):
            return reply.status, headers, body
        start = int(asked[1])
        if start >= len(body):
            return 416, headers | {"Content-Range": f"bytes */{len(body)}"}, b""
        end = min(int(asked[2] or len(body)) + 1, len(body))
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(body)}"}, body[start:end]

    def _repeat(self, data, pause):
        while not self.owner._closing.wait(pause):
            self.wfile.write(data)

    def _stall(self):
        self.owner._closing.wait()

    def log_message(self, *arguments):
        pass
