"""A small OpenAI-compatible server on loopback, which records what it is sent."""

import json
import shlex
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Runs it as a process, once the port is filled in.
COMMAND = shlex.join([sys.executable, __file__]) + " {port}"


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def usage(output_tokens, **details):
    counts = {"prompt_tokens": 100, "completion_tokens": output_tokens}
    return {"choices": [], "usage": counts | {"prompt_tokens_details": details or None}}


def ordinary(body):
    tokens = body["max_tokens"]
    words = [delta(content="a")] * tokens
    return [delta(role="assistant"), *words, delta("length"), usage(tokens, cached_tokens=30)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.answer(None)

    def do_POST(self):
        with suppress(ConnectionError):  # a client that timed out has left
            self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def answer(self, body):
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.server.seen.append((self.server.url, self.path, key, body))
        if self.server.key not in (None, key):
            self.send(401, ['{"error": {"message": "Unknown key"}}'])
        elif self.path == "/v1/models":
            self.send(200, ['{"data": [{"id": "listed-model"}]}'])
        elif self.path in ("/v1/chat/completions", "/v1/completions"):
            events = [f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in self.server.script(body)]
            self.send(200, [": ping\n\n", *events, "data: [DONE]\n\n"])
        else:
            self.send(404, ["Not found"])

    def send(self, status, pieces):
        """HTTP chunks that end in the middle of lines, as a proxy may cut them."""
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        data = "".join(pieces).encode()
        parts = [data[start : start + 50] for start in range(0, len(data), 50)]
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in [*parts, b""]))


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def chats(self):
        return [(key, body) for url, _, key, body in self.seen if url == self.url and body]


@contextmanager
def scripted_server(script=ordinary, key=None, seen=None, port=0):
    """`script` gives a request's chunks. Servers that share `seen` record their order in it."""
    with Server(("127.0.0.1", port), Handler) as server:
        server.script, server.key, server.seen = script, key, [] if seen is None else seen
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with scripted_server(port=int(sys.argv[1])):
        threading.Event().wait()
