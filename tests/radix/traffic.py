"""Seeded traffic of several shapes, and a replay of it. A request is a list of page symbols."""

import random
from heapq import heappop, heappush
from itertools import accumulate, count, islice

from kvgrove_radix.cache import PrefixCache
from kvgrove_radix.rules import Rules
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens


class BlockCache(PrefixCache):
    recomputed_tokens = 0


def block_cache(pages, policy, **shares):
    return BlockCache(pages, 1, Rules(policy, shares=shares))


def replay(cache, requests, tenant_id="a"):
    """The tokens found cached."""
    hits = 0
    for request in requests:
        tokens, claim = as_tokens(request), cache.open(Namespace(tenant_id))
        handle = cache.acquire(claim, tokens)
        hits += handle.matched_tokens
        cache.publish(handle, tokens, len(tokens))
        cache.release(handle)
        cache.close(claim)
    return hits


class Traffic:
    """Each shape is endless, and no two share a page."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._symbols = count()

    def new(self, fewest, most=None):
        return list(islice(self._symbols, self.random.randint(fewest, most or fewest)))

    def zipf(self, items=600, exponent=0.9, drift=0.0):
        """With `drift`, each request has that chance of a new item taking the first rank."""
        prompts = [self.new(2, 12) for _ in range(items)]
        weights = list(accumulate(rank**-exponent for rank in range(1, items + 1)))
        while True:
            if self.random.random() < drift:
                prompts = [self.new(2, 12), *prompts[:-1]]
            yield self.random.choices(prompts, cum_weights=weights)[0]

    def window(self, items=60, drift=0.2):
        """A working set that slides, for which LRU is hard to beat."""
        return self.zipf(items, 0, drift)

    def scan(self):
        while True:
            yield self.new(2, 12)

    def loop(self, pages):
        prompts = [self.new(5) for _ in range(pages // 5)]
        while True:
            yield from prompts

    def documents(self):
        """A system prompt, a popular or rare document, and a question that is never repeated."""
        system = self.new(4)
        for document in self.zipf(300):
            yield system + document + self.new(1, 4)

    def chats(self, gap=60, goes_on=lambda turn, added: 0.3 if turn == 0 else 0.8):
        """Conversations on three system prompts, which return after about `gap` requests."""
        systems, waiting = [self.new(1, 5) for _ in range(3)], []
        for now in count():
            if waiting and waiting[0][0] <= now:
                _, turn, prompt = heappop(waiting)
            else:
                turn, prompt = 0, self.random.choice(systems)
            added = self.new(*self.random.choice([(1, 2), (4, 10)]))
            prompt = prompt + added
            yield prompt + self.new(1)
            if len(prompt) < 60 and self.random.random() < goes_on(turn, len(added)):
                heappush(
                    waiting, (now + gap * self.random.lognormvariate(0, 0.8), turn + 1, prompt)
                )

    def agents(self):
        return self.chats(8, lambda turn, added: 0.92)

    def mix(self, *shapes):
        while True:
            yield next(self.random.choice(shapes))

    def phases(self, requests, *shapes):
        while True:
            for shape in shapes:
                yield from islice(shape, requests)
