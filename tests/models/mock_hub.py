"""A model hub on loopback that speaks enough of the real protocol for the hub's own client."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "org/model"
COMMIT = "c0ffee00" * 5


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.newer_files = None  # the names that a later commit lists
        self.requests = 0
        self.downloads = []
        self.gated = False
        self.stalled_file = None  # sent halfway, and the rest once `proceed` is set
        self.proceed = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = self.path.partition("?")[0]
        if path == f"/api/models/{REPO}" and hub.newer_files is not None:
            self._list("f00d" * 10, hub.newer_files)
        elif path in (f"/api/models/{REPO}", f"/api/models/{REPO}/revision/{COMMIT}"):
            self._list(COMMIT, hub.files)
        elif not path.startswith(f"/{REPO}/resolve/"):
            self._reply(401, b"", error="RepoNotFound")
        elif hub.gated:
            self._reply(401, b"", error="GatedRepo")
        else:
            name = path.split("/", 5)[5]
            if self.command == "GET":
                hub.downloads.append(name)
            self._reply(200, hub.files[name], stall=name == hub.stalled_file)

    do_HEAD = do_GET

    def _list(self, commit, names):
        siblings = [{"rfilename": name} for name in names]
        self._reply(200, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())

    def _reply(self, status, body, error=None, stall=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if stall:
                    self.server.proceed.wait()
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


@contextmanager
def mock_hub(files):
    """Serve `files`, a dict of names and bytes, as the model REPO."""
    with Hub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.proceed.set()
            hub.shutdown()
