"""A folder served over HTTP on loopback, by a server that knows nothing of range requests."""

import hashlib
import socket
import struct
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class FolderHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        if "private" in self.path and not (self.headers["Authorization"] or self.path.endswith("=secret")):
            return self.send_error(403)
        self.server.asked.append(self.path)
        if self.command == "GET" and (faults := self.server.faults.get(self.path)) and (fault := faults.pop(0)):
            return self.fail(fault)
        if location := self.server.redirects.get(self.path):
            self.send_response(302)
            self.send_header("Location", location)
            return self.end_headers()
        if self.command == "GET":
            self.server.fetched.append(self.path)
        return super().send_head()

    def fail(self, fault):
        if fault == "cut":
            with super().send_head() as file:
                self.wfile.write(file.read(50))
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        else:
            self.send_error(fault)

    def send_header(self, keyword, value):
        if keyword == "Last-Modified" and "ETag" not in self.server.withheld:
            super().send_header("ETag", hashlib.sha1(Path(self.translate_path(self.path)).read_bytes()).hexdigest())
        if keyword not in self.server.withheld:
            super().send_header(keyword, value)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder, handler=FolderHandler):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.fetched, server.withheld = [], {"Last-Modified"}
        # By path: where to send the client, and how its next downloads fail.
        server.asked, server.redirects, server.faults = [], {}, {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
