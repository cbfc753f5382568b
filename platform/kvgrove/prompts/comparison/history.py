"""Each tenant's recent prompts as hashes, and the search for those related to a new prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from kvgrove.prompts.comparison.divergence import PromptDiff
from kvgrove.prompts.comparison.fingerprints import Fingerprints, PromptDigest, ReplyEnding
from kvgrove.prompts.prefix import common_length
from kvgrove.prompts.tenant_lru import TenantLRU

_TENANT_HASHES, _TOTAL_HASHES = 2**18, 2**22  # 8 bytes each
_DIGEST_HASHES = 128  # what a digest's own objects weigh
_TENANT_KEYS, _TOTAL_KEYS = 2**15, 2**18  # about 200 bytes each
_KEYS_AT_EACH_END = 128
_CANDIDATES = 3


@dataclass(eq=False, slots=True)
class PastPrompt:
    serial: int  # a later prompt has a greater one
    digest: PromptDigest
    fork: int  # how many messages of its dialogue an earlier prompt began with too
    stored: bool | None  # None until it is known
    replies: tuple[ReplyEnding, ...] = ()  # of its first few choices


class Relatives(NamedTuple):
    """The earlier prompts that a new one extends or differs from."""

    known_tokens: int  # how much of the prompt is known to have begun an earlier one
    holder: PastPrompt | None  # the latest such prompt
    extends: bool  # it begins with the whole of one
    fork: int
    contrasts: list[PromptDiff]  # with those that it may be a changed form of
    previous_turn: PastPrompt | None  # the longest prompt whose whole dialogue it goes on from


class PromptHistory:
    """Each tenant's recent prompts, indexed by their fingerprints."""

    def __init__(self) -> None:
        self._prompts: TenantLRU[PastPrompt] = TenantLRU(_TENANT_HASHES, _TOTAL_HASHES)  # by serial
        # The serial of the latest prompt with a fingerprint, or of a request's first prompt.
        self._latest: TenantLRU[int] = TenantLRU(_TENANT_KEYS, _TOTAL_KEYS)
        self._serials = count(1)

    def next_serial(self) -> int:
        return next(self._serials)

    def add(
        self, tenant_id: str, request_id: str, now: Fingerprints, fork: int, stores: bool
    ) -> PastPrompt:
        digest = now.digest
        earlier = PastPrompt(self.next_serial(), digest, fork, None if stores else False)
        self._prompts.put(tenant_id, [earlier.serial], earlier, digest.size + _DIGEST_HASHES)
        lists = (digest.prefixes, digest.dialogue, digest.samples, now.dialogue_prefixes)
        keys = [fingerprint for each in lists for fingerprint in _ends(each)]
        self._latest.put(tenant_id, [*keys, request_id], earlier.serial)
        return earlier

    def find(self, tenant_id: str, key: int | str) -> PastPrompt | None:
        """An earlier prompt, by a fingerprint or by its request's id."""
        return self._prompts.get(tenant_id, self._latest.get(tenant_id, key))

    def forget(self, tenant_id: str) -> None:
        self._prompts.forget(tenant_id)
        self._latest.forget(tenant_id)

    def relatives(self, tenant_id: str, now: Fingerprints) -> Relatives:
        """Find the related prompts.

        The latest one that shares the most of the dialogue's start is taken for its previous turn.

        If the dialogue changed early on, that turn is found by what else the two share.
        """
        digest = now.digest
        pieces, holder = self._deepest(tenant_id, digest.prefixes)
        known_tokens = digest.stops[pieces - 1] if pieces else 0
        fork, closest = self._deepest(tenant_id, now.dialogue_prefixes)
        turn_before = self._turn_before(tenant_id, now)
        candidates = [closest, *self._most_alike(tenant_id, now)]
        known = [each for each in dict.fromkeys([holder, turn_before, *candidates]) if each]
        extended = [each for each in known if now.extends(each.digest)]
        if holder is not None and holder in extended:
            known_tokens = max(known_tokens, holder.digest.stops[-1])

        # A prompt that goes on from one turn is not a changed form of any before that.
        turns = (closest, turn_before) if now.roles else (holder,)
        since = max((turn.serial for turn in turns if turn and turn in extended), default=0)
        # Several agents may read one transcript. Each is compared only with its own turns.
        own = [each for each in known if _same_agent(digest, each.digest)]
        has_own_turn = any(
            each.digest.dialogue and (each in extended or _goes_on_from(digest, each.digest))
            for each in own
        )
        contrasts = [
            PromptDiff(now, each.digest, each.fork)
            for each in dict.fromkeys(candidates)
            if each and each.serial > since and each not in extended
            if each in own or not has_own_turn
            if common_length(digest.dialogue, each.digest.dialogue) >= fork
        ]
        previous_turn = max(extended, key=lambda each: len(each.digest.dialogue), default=None)
        extends = has_own_turn or holder in extended or closest in extended
        return Relatives(known_tokens, holder, extends, fork, contrasts, previous_turn)

    def _deepest(self, tenant_id: str, prefixes: Sequence[int]) -> tuple[int, PastPrompt | None]:
        for length in range(len(prefixes), 0, -1):
            if earlier := self.find(tenant_id, prefixes[length - 1]):
                return length, earlier
        return 0, None

    def _turn_before(self, tenant_id: str, now: Fingerprints) -> PastPrompt | None:
        """The latest prompt whose dialogue begins with all before the assistant's last message."""
        asked = max((i for i, role in enumerate(now.roles) if role == "assistant"), default=0)
        return self.find(tenant_id, now.dialogue_prefixes[asked - 1]) if asked else None

    def _most_alike(self, tenant_id: str, now: Fingerprints) -> list[PastPrompt]:
        keys = [*_ends(now.digest.dialogue), *_ends(now.digest.samples)]
        votes = Counter(filter(None, (self.find(tenant_id, key) for key in keys)))
        return [earlier for earlier, _ in votes.most_common(_CANDIDATES)]


def _same_agent(now: PromptDigest, earlier: PromptDigest) -> bool:
    return now.system == earlier.system and now.tool_set == earlier.tool_set


def _goes_on_from(now: PromptDigest, earlier: PromptDigest) -> bool:
    """Whether a dialogue continues an earlier one, except perhaps for its last message.

    That may be an instruction that an agent puts after the transcript each time.
    """
    return common_length(now.dialogue, earlier.dialogue) >= max(len(earlier.dialogue) - 1, 1)


def _ends(hashes: Sequence[int]) -> list[int]:
    """The first and last hashes. Only these are indexed, so that adding a long prompt is quick."""
    if len(hashes) <= 2 * _KEYS_AT_EACH_END:
        return list(hashes)
    return [*hashes[:_KEYS_AT_EACH_END], *hashes[-_KEYS_AT_EACH_END:]]
