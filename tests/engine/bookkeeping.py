"""Runs the real scheduler and cache with no model and no KV, so that long runs are quick."""

from itertools import count

from kvgrove.engine.scheduling.scheduler import Limits, Scheduler
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.protocol import Caching, Urgency
from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens

PAGE_TOKENS = 16


def weights(policy="elastic", **by_tenant):
    return Rules(policy, shares={name: Share(weight=each) for name, each in by_tenant.items()})


class Worker:
    def __init__(self, rules=None, pool_tokens=8000, step_tokens=512, slots=64, kind=PrefixCache):
        self.cache = kind(pool_tokens // PAGE_TOKENS, PAGE_TOKENS, rules or Rules())
        self.scheduler = Scheduler(self.cache, Limits(step_tokens, slots))
        self.open, self.stranded = [], []
        self.steps = self.forward_tokens = 0
        self._ids, self._symbols = count(), count(10)

    def fresh(self, tokens):
        """A prompt that begins like no other."""
        return [next(self._symbols)] * tokens

    def submit(self, tenant, prompt, output=1, urgency=None, **caching):
        """`prompt` is the tokens, or how many fresh ones."""
        tokens = as_tokens(self.fresh(prompt) if isinstance(prompt, int) else prompt)
        sequence = Sequence(next(self._ids), Namespace(tenant), tokens, output, Caching(**caching))
        sequence.urgency = urgency or Urgency()
        self.open.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def top_up(self, most, tenant, *sizes, **options):
        for _ in range(most - sum(each.namespace.tenant_id == tenant for each in self.open)):
            self.submit(tenant, *sizes, **options)

    def end(self, sequence):
        self.open.remove(sequence)
        self.scheduler.end(sequence)

    def step(self, planned=lambda chunks: None):
        """Each sequence samples a token of its own, so choices differ."""
        chunks = self.scheduler.plan().chunks
        planned(chunks)
        self.steps += 1
        self.forward_tokens += sum(len(chunk.token_ids) for chunk in chunks)
        if chunks:
            self.scheduler.commit({c.sequence_id: [c.sequence_id] for c in chunks if c.samples})
        self.stranded += self.scheduler.stranded
        for each in [*self.scheduler.stranded, *filter(_is_done, self.scheduler.running)]:
            self.end(each)

    def until(self, condition, meanwhile=lambda: None, most_steps=20_000):
        """Returns the steps that it took."""
        for steps in range(most_steps):
            if condition():
                return steps
            meanwhile()
            self.step()
        raise AssertionError("it starves")

    def run(self, *request, **options):
        """One whole request."""
        sequence = self.submit(*request, **options)
        self.until(lambda: sequence.ended)
        return sequence

    def drain(self, meanwhile=lambda: None):
        self.until(lambda: not self.open, meanwhile)

    def used_tokens(self, tenant):
        return self.cache.accounts[tenant].used_pages * PAGE_TOKENS

    def pinned_tokens(self, tenant):
        return self.cache.accounts[tenant].pinned_pages * PAGE_TOKENS


def _is_done(sequence):
    has_prompt = sequence.computed_tokens >= sequence.prompt_tokens
    return has_prompt and sequence.output_tokens == sequence.max_output_tokens
