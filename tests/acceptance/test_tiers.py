"""The disk tier through real servers: restarts, crashes, purges while offline, and deletion."""

from random import Random

import httpx
import pytest
from tokenizers import Tokenizer

from tests.api.calls import bearer, ok
from tests.engine.tiers.leaks import leaks, secrets_of
from tests.serving import serve, wait_until

pytestmark = pytest.mark.acceptance

DISK = ("--disk-cache-gb", 1, "--served-model-name", "m")
WORDS = "the a ferry river ledger quiet brass window north copper follows under seven open".split()  # noqa: SIM905


def prose(seed, words):
    return " ".join(Random(seed).choices(WORDS, k=words))


def call(server, key, method, path, session="", **options):
    headers = bearer(key) | ({"x-session-id": session} if session else {})
    return ok(httpx.request(method, server.url + path, headers=headers, timeout=600, **options))


def complete(server, key, prompt, session=""):
    body = {"model": "m", "prompt": prompt, "max_tokens": 8, "temperature": 0}
    reply = call(server, key, "POST", "/v1/completions", session, json=body)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["text"]


def entry_files(folder):
    return list(folder.glob("*/*/*"))


def test_a_persisted_prefix_is_not_computed_again_after_a_restart(real_model, tmp_path):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    prompt = tokenizer.encode(prose(0, 4000)).ids[:4000]
    prompt += tokenizer.encode("\n\nThe words of this list are").ids
    with serve(real_model, tmp_path, *DISK) as server:
        key = server.new_tenant(persist_cache=True)
        cold_cached_tokens, cold_text = complete(server, key, prompt)
    with serve(real_model, tmp_path, *DISK) as server:
        cached_tokens, text = complete(server, key, prompt)
        assert call(server, key, "GET", "/v1/cache")["restored_tokens"] == 4000
    assert (cold_cached_tokens, cached_tokens) == (0, 4000)
    assert text == cold_text


def test_the_disk_outlasts_a_crash_reveals_nothing_and_hears_of_purges(tiny_model, tmp_path):
    text, other, folder = prose(1, 200), prose(2, 200), tmp_path / "data/cache"
    token_ids = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode(text).ids
    whole_tokens = (len(token_ids) - 1) // 16 * 16
    with serve(tiny_model, tmp_path, *DISK) as server:
        names = ("kept", "purged", "closed", "deleted", "deleted-live")
        keys = {name: server.new_tenant(name, persist_cache=True) for name in names}
        keys["plain"] = server.new_tenant("plain")
        replies = {complete(server, key, text) for key in keys.values()}
        ((_, cold_text),) = replies
        complete(server, keys["closed"], other, session="s")

        def is_written():
            report = call(server, server.admin_key, "GET", "/admin/cache")
            disk = report["tiers"]["disk"]
            waits = report["tenants"]["closed"]["disk_tokens"] < 1.5 * whole_tokens
            return not waits and disk["written_tokens"] == disk["cached_tokens"]

        wait_until(is_written, "the writer")
        metrics = httpx.get(f"{server.url}/metrics", headers=bearer(server.admin_key), timeout=600)
        assert 'kvgrove_tier_written_tokens_total{tier="disk"}' in metrics.text
        server.process.kill()
    assert len(list(folder.glob("*/*/"))) == len(names)

    with serve(tiny_model, tmp_path, *DISK, "--disk-cache-dir", tmp_path / "elsewhere") as server:
        call(server, keys["purged"], "DELETE", "/v1/cache")
        call(server, keys["closed"], "DELETE", "/v1/sessions/s")
        httpx.delete(f"{server.url}/admin/tenants/deleted", headers=bearer(server.admin_key))

    with serve(tiny_model, tmp_path, *DISK) as server:
        wait_until(lambda: len(list(folder.glob("*/*/"))) == 3, "two folders to be erased")
        httpx.delete(f"{server.url}/admin/tenants/deleted-live", headers=bearer(server.admin_key))
        wait_until(lambda: len(list(folder.glob("*/*/"))) == 2, "one more to be erased")
        for name, is_kept in {
            "kept": True,
            "closed": True,
            "purged": False,
            "plain": False,
        }.items():
            cached_tokens, reply = complete(server, keys[name], text)
            assert (cached_tokens >= whole_tokens, reply) == (is_kept, cold_text), name
        assert complete(server, keys["closed"], other)[0] < 32
    assert entry_files(folder)
    assert leaks(tmp_path, secrets_of(tiny_model, token_ids, text[:60])) == set()

    with serve(tiny_model, tmp_path) as server:
        assert "--disk-cache-gb is 0" in server.log()
        call(server, server.admin_key, "DELETE", "/admin/cache")
    with serve(tiny_model, tmp_path, *DISK) as server:
        assert complete(server, keys["kept"], text) == (0, cold_text)
    assert not any("Traceback" in path.read_text() for path in tmp_path.glob("*.log"))


def test_after_a_restart_requests_find_the_replica_that_stored_them(tiny_model, tmp_path):
    flags, texts = (*DISK, "--replicas", 2), [prose(seed, 100) for seed in range(6)]
    with serve(tiny_model, tmp_path, *flags) as server:
        key = server.new_tenant(persist_cache=True)
        cold = {text: complete(server, key, text)[1] for text in texts}
    assert len({path.parts[-3] for path in entry_files(tmp_path / "data/cache")}) == 2
    with serve(tiny_model, tmp_path, *flags) as server:
        for text in reversed(texts):
            cached_tokens, reply = complete(server, key, text)
            assert (cached_tokens >= 80, reply) == (True, cold[text])
