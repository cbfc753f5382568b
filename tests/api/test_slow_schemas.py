"""A schema that takes long to compile holds up only the tenant that sent it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from kvgrove.guidance import compile_grammar
from tests.api.calls import bearer, chat, ok
from tests.api.test_delivery import rig, shared_rig  # noqa: F401


def emails(count):
    fields = {f"mail{n}": {"type": "string", "format": "email"} for n in range(count)}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def test_neighbours_are_answered_while_a_large_schema_compiles(rig, monkeypatch):  # noqa: F811
    compiling, release = threading.Event(), threading.Event()

    def compile_slowly(trie, source):
        if "mail879" in source:
            compiling.set()
            release.wait()
        return compile_grammar(trie, source)

    monkeypatch.setattr("kvgrove.gateway.preparation.grammars.compile_grammar", compile_slowly)
    with (
        rig.serving() as http,
        httpx.Client(base_url=rig.url, headers=bearer(rig.other_key), timeout=120) as neighbour,
        ThreadPoolExecutor() as pool,
    ):
        large = pool.submit(chat, http, response_format=emails(880))
        try:
            assert compiling.wait(120)
            ok(chat(neighbour))
            ok(chat(neighbour, response_format=emails(2)))
            assert not large.done()
        finally:
            release.set()
        assert ok(large.result())["choices"][0]["message"]["content"].startswith("{")
