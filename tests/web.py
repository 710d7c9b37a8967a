"""A web server on loopback that serves a folder, and can demand a signature, fail, stall or be slow."""

import base64
import contextlib
import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        with contextlib.suppress(ConnectionError):  # A client that gives up.
            super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        name, _, query = self.path.partition("?")
        server.requests.append((self.command, name))
        user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode(errors="replace")
        path = Path(self.translate_path(name))
        spelling = unquote if path.is_dir() else str  # A client that follows a redirect may rewrite the escapes.
        is_signed = server.query is None or spelling(server.query) == spelling(query)
        if not is_signed or server.user not in (None, user):
            return self._refuse(403)
        if status := server.before_headers(name):
            return self._refuse(status)
        if path.is_dir():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        if not path.is_file():
            return self._refuse(404)
        content = path.read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and not (content := content[int(span[1]) : int(span[2]) + 1]):
            return self._refuse(416)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            for piece in server.pieces(name, content):
                self.wfile.write(piece)

    def _refuse(self, status):
        self.send_response(status)
        self.send_header("Content-Length", 0)
        self.end_headers()


class WebServer(ThreadingHTTPServer):
    """Tests replace `before_headers`, which may return a status, and `pieces`."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.query = None
        self.user = None
        self.requests = []
        self.closed = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def before_headers(self, name):
        return None

    def pieces(self, name, content):
        yield content

    def stall(self):
        """Say nothing more on this connection."""
        self.closed.wait()
        raise ConnectionAbortedError

    def downloads(self, suffix=""):
        return [name for method, name in self.requests if method == "GET" and name.endswith(suffix)]
