"""Runs prompts through an in-process engine."""

import time
from dataclasses import dataclass, field
from itertools import count

from kvgrove.protocol import Caching, EngineSettings, Finish, Purge, Sampling, Submit, Urgency
from kvgrove.worker.loading import load_engine


@dataclass
class Reply:
    token_ids: list = field(default_factory=list)
    text: str = ""
    logprobs: list = field(default_factory=list)
    finish: Finish | None = None


class Driver:
    def __init__(self, folder, clock=time.monotonic, **settings):
        settings.setdefault("kv_cache_tokens", 8192)
        settings.setdefault("target_itl_ms", 3_600_000)  # steps must not depend on the machine
        settings.setdefault("enable_speculation", False)  # drafts depend on step times too
        settings.setdefault("max_session_wait_seconds", 0)  # and evictions on real pauses
        self.engine = load_engine(EngineSettings(model_folder=str(folder), **settings), clock=clock)
        self.replies = {}
        self._ids = count()

    def submit(self, prompt, tenant="a", caching=None, urgency=None, **sampling):
        sequence_id = next(self._ids)
        sampling = Sampling(**{"max_tokens": 8, "temperature": 0.0, **sampling})
        self.replies[sequence_id] = Reply()
        caching, urgency = caching or Caching(), urgency or Urgency()
        submit = Submit(sequence_id, tenant, list(prompt), sampling, caching, urgency=urgency)
        self.engine.submit(submit)
        return sequence_id

    def step(self):
        for output in self.engine.step():
            reply = self.replies[output.sequence_id]
            assert reply.finish is None, "output after the terminal event"
            reply.token_ids += output.token_ids
            reply.text += output.text
            reply.logprobs += output.logprobs
            reply.finish = output.finish

    def drain(self):
        while self.engine.has_work:
            self.step()
        stats = self.engine.stats(0)
        assert stats.free_tokens + stats.cached_tokens == stats.capacity_tokens
        assert all(reply.finish for reply in self.replies.values())
        assert stats.forward_tokens == sum(r.finish.forward_tokens for r in self.replies.values())

    def restored(self):
        """For a test that shares it: with nothing running, cached or remembered."""
        for sequence_id in self.replies:
            self.engine.cancel(sequence_id)
        self.drain()
        self.engine.answer(Purge(0, None))
        return self

    def batch(self, prompts, **options):
        ids = [self.submit(prompt, **options) for prompt in prompts]
        self.drain()
        return [self.replies[sequence_id] for sequence_id in ids]

    def one(self, prompt, **options):
        return self.batch([prompt], **options)[0]
