"""A web server on the loopback interface, which can hold, cut off and refuse its replies."""

import gzip
import http.server
import re
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    honours_ranges = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        """Is given each request first. It returns a status, a path to go to, a fault or None.

        The faults are "cut", "hang up", "all" of the file for a range, and a "short" range.
        """
        self.compresses = False
        self.labels = lambda etag: {"ETag": etag}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a client may close its connection at any time


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.fault(self)
        path = self.server.folder / urllib.parse.unquote(self.path.partition("?")[0])[1:]
        if fault == "hang up":
            return
        if str(fault).startswith("/"):
            self.send_response(302)
            self.send_header("Location", fault)
            self.end_headers()
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        data = path.read_bytes()
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        compresses = self.server.compresses and "gzip" in self.headers.get("Accept-Encoding", "")
        if compresses:
            data = gzip.compress(data)
        if asked and self.server.honours_ranges and fault != "all":
            first, last = asked.groups()
            part = (
                slice(int(first), int(last) + 1 if last else None)
                if first
                else slice(-int(last), None)
            )
            taken = range(len(data))[part]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {taken.start}-{taken.stop - 1}/{len(data)}")
            data = data[part][: len(taken) // 2 if fault == "short" else None]
        else:
            self.send_response(200)
        self.send_header("Content-Length", len(data))
        if compresses:
            self.send_header("Content-Encoding", "gzip")
        for label in self.server.labels(f'"{path.stat().st_mtime_ns}"').items():
            self.send_header(*label)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass
