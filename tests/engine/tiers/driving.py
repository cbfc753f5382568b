"""An in-process engine with tiers, whose clock the test moves and whose restarts are crashes."""

import shutil
import tempfile
import time
from pathlib import Path
from random import Random
from unittest.mock import patch

from kvgrove.kernels.page_transfers import PageTransfers
from kvgrove.protocol import Caching, Configure, Flush, SyncPurges, TierTerms
from kvgrove.worker.purge_follower import PurgeFollower
from kvgrove_radix.rules import Rules
from tests.engine.driving import Driver
from tests.tiny import VOCAB_SIZE

POOL_TOKENS = 256
PERSISTS = {"a": TierTerms(key=b"a" * 32), "b": TierTerms(key=b"b" * 32)}


def prompt(seed, length=200):
    return Random(seed).choices(range(3, VOCAB_SIZE), k=length)


class Tiered(Driver):
    def __init__(
        self, model, folder, terms=None, rules=None, later_seconds=0.0, generations=None, **settings
    ):
        self.model, self.folder, self.later_seconds = model, Path(folder), later_seconds
        self.settings = {"kv_cache_tokens": POOL_TOKENS, "disk_cache_gb": 0.1, **settings}
        self._skipped_seconds = 0.0
        with patch("time.time", return_value=time.time() + later_seconds):
            super().__init__(model, self._now, disk_cache_folder=str(folder), **self.settings)
        self._purges = PurgeFollower(self.engine)
        self.sync_purges(generations or {})
        self.configure(terms or {}, rules or Rules())

    def _now(self):
        return time.monotonic() + self._skipped_seconds

    def configure(self, terms, rules=None):
        self.terms, self.rules = terms, rules or self.rules
        self.ask(Configure(0, self.rules, terms))

    def sync_purges(self, generations):
        self.generations = generations
        self._purges.sync(SyncPurges(0, generations, is_complete=True))
        self.engine.answer(Flush(0, 120))

    def ask(self, query):
        answer = self.engine.answer(query)
        self.engine.answer(Flush(0, 120))
        return answer

    def skip(self, seconds):
        self._skipped_seconds += seconds
        self.ask(Flush(0, 120))

    def restarted(self, terms=None, later_seconds=0.0, model=None, generations=None, **settings):
        """A new engine on a copy of the folder as it is now."""
        copy = Path(tempfile.mkdtemp(dir=self.folder.parent), "copy")
        shutil.copytree(self.folder, copy)
        later_seconds += self.later_seconds + self._skipped_seconds
        terms = self.terms if terms is None else terms
        settings = self.settings | settings | {"generations": generations or self.generations}
        return Tiered(model or self.model, copy, terms, self.rules, later_seconds, **settings)

    def flood(self):
        """Push all else out of the pool, and leave nothing in a tier."""
        self.one(prompt(999, POOL_TOKENS - 1), tenant="flood", max_tokens=1, store=False)

    def one(self, tokens, tenant="a", max_tokens=4, **caching):
        return super().one(tokens, tenant=tenant, max_tokens=max_tokens, caching=Caching(**caching))

    def cached(self, tokens, tenant="a", **caching):
        return self.one(tokens, tenant, **caching).finish.cached_tokens

    def tier(self, name="disk"):
        return self.engine.stats(0).tiers[name]

    def files(self):
        return sorted(self.folder.glob("*/*/*"))


def check_announced_writes(engine, monkeypatch):
    """From now on, a step must tell the pool's transfers of every page that it changes."""
    runner, announced = engine.runner, set()
    forward, pages = runner.forward, runner.pool.memory.pages
    monkeypatch.setattr(PageTransfers, "is_busy", True)
    monkeypatch.setattr(PageTransfers, "before_writing", lambda _, pages: announced.update(pages))

    def checked_forward(plan):
        announced.clear()
        before = pages.clone()
        forward(plan)
        assert set((pages != before).any(1).nonzero().flatten().tolist()) <= announced

    monkeypatch.setattr(runner, "forward", checked_forward)
