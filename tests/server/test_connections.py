"""The limits on connections, on real sockets, in front of an application that needs no model."""

import asyncio
import json
import socket
import ssl
import threading
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
import uvloop

from kvgrove.api.http.tenant_shares import UnreadReplies
from kvgrove.gateway.limits import Limits
from kvgrove.server.http_server import serving_http
from kvgrove.server.tls import tls_options
from kvgrove.settings import Settings
from tests.server.test_operations import make_certificate
from tests.serving import wait_until

GET = b"GET /small HTTP/1.1\r\nhost: x\r\n\r\n"
CHUNKED = b"POST /headers HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n"
LARGE_BYTES = 4_000_000


class Site:
    """`/hold/TENANT` is an authenticated request that lasts until its client leaves."""

    def __init__(self, address, is_secure):
        self.address = address
        self.is_secure = is_secure
        self.sockets = ExitStack()
        self.open_paths = []
        self.ended_paths = []

    async def app(self, scope, receive, send):
        path, body = scope["path"], b"ok"
        self.open_paths.append(path)
        try:
            if path.startswith("/hold/"):
                scope["state"]["caller"] = SimpleNamespace(tenant_id=path.removeprefix("/hold/"))
                while (await receive())["type"] != "http.disconnect":
                    pass
            elif path == "/headers":
                while (await receive()).get("more_body"):
                    pass
                body = b",".join(name for name, _ in scope["headers"])
            elif path == "/large":
                body = b"x" * LARGE_BYTES
            headers = [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})
        finally:
            self.open_paths.remove(path)
            self.ended_paths.append(path)

    def connect(self, data=b"", *, handshake=True, source="127.0.0.1"):
        client = self.sockets.enter_context(socket.socket())
        client.settimeout(60)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        client.bind((source, 0))
        client.connect(self.address)
        if self.is_secure and handshake:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            client = self.sockets.enter_context(context.wrap_socket(client))
        client.sendall(data)
        return client

    def hold(self, tenant):
        path = f"/hold/{tenant}"
        before = (self.open_paths + self.ended_paths).count(path)
        client = self.connect(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        wait_until(lambda: (self.open_paths + self.ended_paths).count(path) > before, path)
        return client


@pytest.fixture(params=["http", "https"])
def serving(request, tmp_path, caplog):
    tls = {}
    if request.param == "https":
        cert, key = make_certificate(tmp_path)
        tls = tls_options(Settings(ssl_certfile=cert, ssl_keyfile=key))
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(120)

    @contextmanager
    def serve(**limits):
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
        site, stack = Site(listener.getsockname(), bool(tls)), AsyncExitStack()
        http = run(stack.enter_async_context(serving_http(listener, tls, Limits(**limits))))
        http.switch_to(UnreadReplies(2**30).counting(site.app))
        try:
            with site.sockets:
                yield site
        finally:
            run(stack.aclose())

    yield serve
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert [record.getMessage() for record in caplog.get_records("call")] == []


def reply_of(client):
    with HTTPResponse(client) as reply:
        reply.begin()
        return reply.status, reply.read()


def read_until_closed(client):
    data = bytearray()
    with suppress(ConnectionError, ssl.SSLError):
        while piece := client.recv(65536):
            data += piece
    return bytes(data)


def test_headers_past_their_limits_get_431(serving):
    filler = b"a" * 5_000_000
    with serving() as site:
        for request, problem in [
            (b"GET /small HTTP/1.1\r\nx: " + filler, "headers are longer than 65536 bytes"),
            (b"GET /small HTTP/1.1\r\n" + filler, "headers are longer than 65536 bytes"),
            (b"GET /" + filler, "URL is longer than 16384 bytes"),
            (b"GET /small?" + b"a&" * 200 + b" HTTP/1.1\r\n\r\n", "128 query parameters"),
            (b"GET /small HTTP/1.1\r\n" + b"x: y\r\n" * 129 + b"\r\n", "more than 128 fields"),
            (CHUNKED + b"0\r\nx: " + filler, "trailers are longer"),
            (CHUNKED + b"1;" + filler, "are longer"),
            (CHUNKED + b"0\r\n" + b"x: y\r\n" * 129 + b"\r\n", "trailers have more than 128"),
        ]:
            status, body = reply_of(site.connect(request))
            error = json.loads(body)["error"]
            assert (status, error["code"]) == (431, "headers_too_large")
            assert problem in error["message"]
        wait_until(lambda: not site.open_paths, "the handlers to end")
        assert "/small" not in site.ended_paths


def test_the_limit_is_exact_and_holds_for_each_request_of_a_connection(serving):
    def request(size_bytes):
        return b"GET /small HTTP/1.1\r\nx: ".ljust(size_bytes - 4, b"a") + b"\r\n\r\n"

    with serving() as site:
        client, statuses = site.connect(), []
        for size_bytes in (65536, 65536, 65537):
            client.sendall(request(size_bytes))
            statuses.append(reply_of(client)[0])
        assert statuses == [200, 200, 431]


def test_a_trailer_is_not_taken_for_a_header(serving):
    with serving() as site:
        client = site.connect(CHUNKED + b"0\r\nauthorization: Bearer x\r\n\r\n")
        assert reply_of(client) == (200, b"transfer-encoding")


def test_silent_and_half_sent_connections_are_closed(serving):
    with serving(stall_seconds=1.5, idle_seconds=3600) as site:
        working = site.hold("a")
        clients = [
            site.connect(),
            site.connect(handshake=False),
            site.connect(b"\x16\x03\x01" if site.is_secure else b"GE", handshake=False),
            site.connect(GET[:-2]),
            site.connect(GET + GET[:-2]),
            site.connect(b"GET /small HTTP/1.1\r\ncontent-length: 99\r\n\r\na"),
        ]
        reused, idle = site.connect(GET), site.connect(GET)
        assert reply_of(reused) == reply_of(idle) == (200, b"ok")
        reused.sendall(b"\r\n")
        replies = [read_until_closed(client).count(b"200 OK") for client in [*clients, reused]]
        assert replies == [0, 0, 0, 0, 1, 1, 0]

        idle.sendall(GET)
        assert reply_of(idle) == (200, b"ok")
        assert site.open_paths == ["/hold/a"]
        working.close()


def test_headers_that_trickle_in_get_no_more_time(serving):
    with serving(stall_seconds=1) as site:
        client = site.connect(b"GET /small HTTP/1.1\r\nx: ")

        def is_refused():
            try:
                client.sendall(b"a")
            except OSError:
                return True

        assert wait_until(is_refused, "the connection to close")


def test_an_idle_connection_is_closed(serving):
    with serving(idle_seconds=0) as site:
        assert read_until_closed(site.connect(GET)).endswith(b"ok")


def test_a_reply_that_is_not_read_is_dropped(serving):
    request = b"GET /large HTTP/1.1\r\n\r\n"
    with serving() as site:
        assert reply_of(site.connect(request)) == (200, b"x" * LARGE_BYTES)
    with serving(stall_seconds=1) as site:
        client = site.connect(request)
        wait_until(lambda: site.ended_paths, "the handler to end")
        assert len(read_until_closed(client)) < LARGE_BYTES / 4


def test_pipelined_requests_are_bounded_and_all_hear_of_a_disconnect(serving):
    with serving() as site:
        assert read_until_closed(site.connect(GET * 100)).count(b"200 OK") == 16
        client = site.connect(b"GET /hold/a HTTP/1.1\r\n\r\n" + GET)
        wait_until(lambda: site.open_paths, "the first request")
        client.close()
        wait_until(lambda: not site.open_paths, "its handler to end")


def test_malformed_requests_are_not_logged(serving):
    with serving() as site:
        assert reply_of(site.connect(b"\0\r\n\r\n"))[0] == 400
        upgrade = b"GET /small HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
        assert reply_of(site.connect(upgrade))[0] == 200


def test_a_flood_of_silent_connections_loses_its_own_oldest(serving):
    with serving(connections=16, stall_seconds=3600) as site:
        site.hold("a")
        bystander = site.connect(source="127.0.0.2")
        flood = [site.connect(handshake=False) for _ in range(60)]
        assert [read_until_closed(client) for client in flood[:46]] == [b""] * 46

        assert reply_of(site.connect(GET)) == (200, b"ok")
        bystander.sendall(GET)
        assert reply_of(bystander) == (200, b"ok")
        assert "/hold/a" in site.open_paths


def test_a_tenant_that_takes_every_connection_loses_them_to_another(serving):
    with serving(connections=16) as site:
        for tenant in "b" + "a" * 20 + "b" * 5:
            site.hold(tenant)
        wait_until(lambda: len(site.open_paths) == 16, "the surplus to close")
        assert site.open_paths.count("/hold/b") == 6
