"""A thousand valid prompts of 100,000 tokens at once."""

import asyncio
import json
from collections import Counter

import httpx
import psutil
import pytest

from tests.serving import serve
from tests.tiny import make_model

pytestmark = pytest.mark.acceptance


async def post(url, key, body):
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
        "Connection: close\r\n"
        f"x-deadline-seconds: 8\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    )
    writer.write(body)
    reply = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
    writer.close()
    return reply["error"]["code"] if "error" in reply else "answered"


async def burst(server, key):
    body = json.dumps({"model": "tiny", "prompt": "7 8 9" * 20_000, "max_tokens": 1}).encode()
    replies = asyncio.gather(*(post(httpx.URL(server.url), key, body) for _ in range(1000)))
    gateway, peak_bytes = psutil.Process(server.process.pid), 0
    async with httpx.AsyncClient(base_url=server.url, timeout=10) as http:
        while not replies.done():
            assert (await http.get("/live")).status_code == 200
            peak_bytes = max(peak_bytes, gateway.memory_info().rss)
            await asyncio.sleep(0.05)
    return Counter(replies.result()), peak_bytes


def test_a_burst_of_huge_prompts_is_answered_in_bounded_memory(tmp_path):
    model = make_model(tmp_path / "long", max_position_embeddings=131_072)
    flags = ["--served-model-name", "tiny", "--kv-cache-tokens", "131072"]
    with serve(model, tmp_path, *flags) as server:
        idle_bytes = psutil.Process(server.process.pid).memory_info().rss
        codes, peak_bytes = asyncio.run(burst(server, server.new_tenant()))

        assert set(codes) <= {"answered", "queue_full", "deadline_exceeded"}, codes
        assert codes["queue_full"] > 0
        assert peak_bytes - idle_bytes < 400 * 2**20
        assert "Traceback" not in server.log()
