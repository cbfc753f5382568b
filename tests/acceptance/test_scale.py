"""A tiny model's server under many streams at once, and over many requests."""

import asyncio
import json
import random
import re

import httpx
import psutil
import pytest

from kvgrove.server.listener import allow_many_connections
from tests.api.calls import bearer
from tests.serving import serve

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

FLAGS = ("--served-model-name", "tiny")
END_OF_STREAM = b"\r\n0\r\n\r\n"


class Connection:
    """A bare client. An HTTP library would take more CPU time than the server."""

    def __init__(self, server, key):
        self._url, self._key = httpx.URL(server.url), key

    async def __aenter__(self):
        host, port = self._url.host, self._url.port
        self._reader, self._writer = await asyncio.open_connection(host, port, limit=2**22)
        return self

    async def __aexit__(self, *error):
        self._writer.close()

    async def begin(self, number, output_tokens):
        """Returns once the request is admitted. Its prompt is new, behind one of a few prefixes."""
        rng = random.Random(number)
        messages = [
            {"role": "system", "content": f"You are assistant {rng.randrange(8)}."},
            {"role": "user", "content": f"What is {rng.randrange(10**9)}?"},
        ]
        fields = {"model": "tiny", "messages": messages, "max_tokens": output_tokens}
        fields |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(fields | {"user": f"user-{number % 1000}"})
        self._writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer {self._key}\r\n"
            f"Host: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await self._reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head

    async def output_tokens(self):
        events = await self._reader.readuntil(END_OF_STREAM)
        assert b"data: [DONE]" in events, events[-500:]
        return int(re.search(rb'"completion_tokens":(\d+)', events)[1])


def cache_of(server):
    reply = httpx.get(f"{server.url}/admin/cache", headers=bearer(server.admin_key), timeout=240)
    return reply.raise_for_status().json()


def test_a_thousand_streams_at_once_all_finish(tiny_model, tmp_path):
    streams, output_tokens = 1000, 64

    async def load(server, keys):
        (worker,) = psutil.Process(server.process.pid).children()
        connections = [Connection(server, keys[number % len(keys)]) for number in range(streams)]
        all_open = asyncio.Barrier(streams)

        async def stream(number):
            async with connections[number] as connection:
                await connection.begin(number, output_tokens)
                if await all_open.wait() == 0:
                    worker.resume()
                return await connection.output_tokens()

        # Otherwise the first streams would end before the last have opened.
        worker.suspend()
        try:
            return await asyncio.gather(*map(stream, range(streams)))
        finally:
            worker.resume()

    allow_many_connections()
    with serve(tiny_model, tmp_path, *FLAGS, "--max-num-seqs", streams) as server:
        keys = [server.new_tenant() for _ in range(50)]
        assert asyncio.run(load(server, keys)) == [output_tokens] * streams
        cache = cache_of(server)
        assert cache["held_tokens"] == cache["running_sequences"] == cache["waiting_sequences"] == 0
        assert "Traceback" not in server.log()


def test_memory_is_flat_over_fifty_thousand_requests(tiny_model, tmp_path):
    """Remembered tokens and removals are the last bounded memories to fill, by 35,000."""

    async def load(server, key, numbers):
        async def one_client():
            async with Connection(server, key) as connection:
                for number in numbers:
                    await connection.begin(number, 2)
                    assert await connection.output_tokens() == 2

        await asyncio.gather(*(one_client() for _ in range(32)))

    resident_mb = {}
    with serve(tiny_model, tmp_path, *FLAGS, "--kv-cache-tokens", 8192, "--trace-mb", 1) as server:
        key, gateway = server.new_tenant(), psutil.Process(server.process.pid)
        for sent in range(5000, 50_001, 5000):
            asyncio.run(load(server, key, iter(range(sent - 5000, sent))))
            sizes = [each.memory_info().rss / 10**6 for each in (gateway, *gateway.children())]
            resident_mb[sent] = sum(sizes)
            print(f"After {sent:,} requests: {' + '.join(f'{size:.1f}' for size in sizes)} MB")
        assert "Traceback" not in server.log()
    assert resident_mb[50_000] - resident_mb[35_000] < 3, resident_mb  # 200 bytes a request
