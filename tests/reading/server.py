"""A folder served over HTTP on loopback, by a server that knows nothing of range requests."""

import hashlib
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class FolderHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        if "private" in self.path and not (self.headers["Authorization"] or self.path.endswith("=secret")):
            return self.send_error(403)
        if self.command == "GET":
            self.server.fetched.append(self.path)
        return super().send_head()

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
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
