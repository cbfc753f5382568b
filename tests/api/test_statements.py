"""The whole gateway in this process, with a real worker, so that its SQL can be counted."""

import asyncio
from contextlib import AsyncExitStack

import httpx
from sqlalchemy import Engine, event

from kvgrove.gateway.authentication import Authenticator
from kvgrove.prompts.renderer import Renderer
from kvgrove.settings import Settings
from kvgrove_tenants.crypto.vault import Vault
from kvgrove_tenants.directory.store import TenantStore
from tests.api.calls import bearer, complete, ok
from tests.cluster.fleets import start_fleet
from tests.gateway.wiring import begin_serving, wired
from tests.tenants.usage.entries import opened


async def client_of_a_gateway(stack, model, url):
    ledger = await stack.enter_async_context(opened(url, now=0))
    store = TenantStore(ledger.database, Vault(bytes(32)))
    authenticator = Authenticator(store, "admin")
    await authenticator.start()
    stack.push_async_callback(authenticator.close)
    worker = await start_fleet(model, kv_cache_tokens=1024)
    stack.push_async_callback(worker.close)
    wiring = wired(store, authenticator, Settings(served_model_name=("tiny",)), ledger=ledger)
    await begin_serving(wiring, worker, Renderer(model, None))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(wiring.app), base_url="http://g")
    stack.push_async_callback(http.aclose)
    quota = {"tokens_per_minute": 10**6, "monthly_token_budget": 10**6}
    tenant = {"name": "acme", **quota, "end_user_quota": quota}
    made = await http.post("/admin/tenants", json=tenant, headers=bearer("admin"))
    http.headers.update(bearer(made.json()["api_key"]))
    # The poll for changes runs by the clock, whatever is served.
    await ledger.database.changes.close()
    return http, ledger


def test_a_long_reply_costs_no_more_queries_than_a_short_one(tiny_model, tmp_path):
    statements = []

    def note(_connection, _cursor, statement, *_rest):
        statements.append(statement)

    async def scenario():
        async with AsyncExitStack() as stack:
            url = f"sqlite:///{tmp_path / 'kvgrove.db'}"
            http, ledger = await client_of_a_gateway(stack, tiny_model, url)
            event.listen(Engine, "before_cursor_execute", note)
            stack.callback(event.remove, Engine, "before_cursor_execute", note)

            async def statements_for(tokens):
                statements.clear()
                reply = await complete(http, max_tokens=tokens, ignore_eos=True, user="u")
                assert ok(reply)["usage"]["completion_tokens"] == tokens
                await ledger.flush()
                return list(statements)

            await statements_for(1)  # loads the end user's total
            short = await statements_for(1)
            assert await statements_for(600) == short
            assert sum(text.startswith("INSERT INTO usage_requests") for text in short) == 1

    asyncio.run(scenario())
