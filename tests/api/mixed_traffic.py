"""Seeded traffic of three unlike tenants, for comparing what-if with real runs."""

import random
from collections import Counter

from tests.api.calls import GREEDY, bearer, ok, token_ids

POOL_TOKENS = 1024
FLAGS = ("--served-model-name", "tiny", "--dtype", "float32", "--kv-cache-tokens", POOL_TOKENS)
FLAGS += ("--no-enable-history-prefill",)  # whether it gets to run would depend on the timing
TENANTS = ("quiet", "busy", "chatty")
_WORDS = ("the", "cache", "keeps", "a", "prefix", "for", "each", "tenant", "hello", "world")


class Traffic:
    """`quiet` sends short prompts that fork inside a page, `busy` asks about many documents, and
    `chatty` holds conversations in sessions. Greedy replies make every run the same."""

    def __init__(self, http, keys, rounds):
        self._http, self._keys, self._rounds = http, keys, rounds

    def run(self):
        """Each tenant's hit rate, from the usage of its replies."""
        self._prompt_tokens, self._hit_tokens = Counter(), Counter()
        chance, conversations = random.Random(0), {}
        for turn in range(self._rounds):
            self._complete("quiet", token_ids(43, seed=1) + token_ids(7, seed=100 + turn))
            for _ in range(4):
                document = chance.choice([2, 2, 3, 4, chance.randrange(1000, 10**6)] + [0] * 3)
                prompt = token_ids(250, seed=document or chance.randrange(1000, 10**6))
                self._complete("busy", prompt, cache_store=chance.random() < 0.9)
            session = f"session-{turn % 2}-{turn // 6}"
            messages = conversations.setdefault(session, [])
            messages.append({"role": "user", "content": " ".join(chance.choices(_WORDS, k=5))})
            reply = self._post("chatty", "chat/completions", session, messages=messages)
            messages.append({"role": "assistant", "content": reply["message"]["content"]})
        return {name: self._hit_tokens[name] / self._prompt_tokens[name] for name in TENANTS}

    def _complete(self, tenant, prompt, **fields):
        self._post(tenant, "completions", "", prompt=prompt, max_tokens=1, **fields)

    def _post(self, tenant, route, session, **fields):
        headers = {**bearer(self._keys[tenant]), "x-session-id": session}
        reply = ok(self._http.post(f"/v1/{route}", json={**GREEDY, **fields}, headers=headers))
        self._prompt_tokens[tenant] += reply["usage"]["prompt_tokens"]
        self._hit_tokens[tenant] += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]


def really(admin, traffic, setting):
    """The hit rates of a run from an empty cache under a setting, which is then taken back."""
    version = ok(admin.get("/admin/cache"))["version"]
    ok(admin.patch("/admin/cache", json=setting))
    ok(admin.delete("/admin/cache"))
    rates = traffic.run()
    ok(admin.post("/admin/cache/revert", json={"version": version}))
    return rates


def predicted(report, field="hit_rate"):
    return {name: rates[field] for name, rates in report["tenants"].items()}
