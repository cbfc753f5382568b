"""Where a prompt leaves an earlier one, and whether it goes on to repeat it.

Any two prompts differ somewhere. A difference counts as a change only if tokens after it had to
be computed though the earlier prompt held them too, or if a conversation's history was rewritten.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from kvgrove.prompts.comparison.fingerprints import (
    Fingerprints,
    PromptDigest,
    PromptPiece,
    ReplyEnding,
)
from kvgrove.prompts.prefix import common_length

Change = Literal[
    "tools_reordered",
    "tools_changed",
    "system_changed",
    "messages_changed",
    "messages_respelt",
    "rendered_differently",
]

# Unrelated prompts share a phrase or two by chance.
_LEAST_SHARED_TOKENS = 24


class Divergence(NamedTuple):
    change: Change
    name: str  # of the tool or message
    token_offset: int
    lost_tokens: int


def reprinted_reply(
    now: Fingerprints, earlier: PromptDigest, replies: Iterable[ReplyEnding], found_tokens: int
) -> Divergence | None:
    """What is lost when a template prints the reply to `earlier` otherwise than it was generated.

    The prompt extends `earlier`. Qwen 3's template, for one, leaves out the reply's reasoning, so
    the answer that stood after it is computed again.
    """
    place = len(earlier.dialogue)
    piece = next((p for p in now.pieces if p.part == "dialogue" and p.place == place), None)
    if piece is None or piece.role != "assistant" or found_tokens >= piece.stop:
        return None
    if (
        place in now.dropped_reasoning
        or not now.keeps_reply_opening(earlier)
        or any(now.moves_reply(piece, ending) for ending in replies)
    ):
        lost_tokens = piece.stop - max(found_tokens, piece.start)
        offset = found_tokens if found_tokens >= earlier.stops[-1] else piece.start
        return Divergence("rendered_differently", piece.name, offset, lost_tokens)
    return None


class PromptDiff:
    """A prompt beside an earlier one that it does not extend."""

    def __init__(self, now: Fingerprints, earlier: PromptDigest, earlier_fork: int) -> None:
        """`earlier_fork` is where the earlier one's own dialogue first held something new."""
        self._now, self._earlier = now, earlier
        self._same_pieces = common_length(now.digest.prefixes, earlier.prefixes)
        self._same_messages = common_length(now.digest.dialogue, earlier.dialogue)
        self._earlier_samples = set(earlier.samples)
        self._dialogue_stop = self._repeated_dialogue_stop(earlier_fork)

    def divergence(self, found_tokens: int) -> Divergence | None:
        """Where the prompt diverges, or None if that cost nothing.

        A cache that keeps all would have found `found_tokens`.
        """
        pieces, same = self._now.pieces, self._same_pieces
        if same == len(pieces):
            return None
        piece, agreed_tokens = pieces[same], pieces[same - 1].stop if same else 0
        # A first question that was also put to another system prompt is no change of this one.
        if found_tokens > piece.stop and self._same_messages == 1:
            return None
        stop = max(self._repeated_samples_stop(found_tokens), self._dialogue_stop)
        offset = found_tokens if agreed_tokens <= found_tokens <= piece.stop else piece.start
        lost_tokens = stop - max(found_tokens, offset)
        return Divergence(*self._change(piece), offset, lost_tokens) if lost_tokens > 0 else None

    def _change(self, piece: PromptPiece) -> tuple[Change, str]:
        now, earlier = self._now.digest, self._earlier
        same_tools = common_length(now.tools, earlier.tools)
        same_system = common_length(now.system, earlier.system)
        before = self._now.pieces[self._same_pieces - 1].part if self._same_pieces else None
        # What was taken away has no piece: the difference lies just before this one.
        lost_last_tools = before == "tools" and same_tools == len(now.tools) < len(earlier.tools)
        if lost_last_tools or bool(now.tools) != bool(earlier.tools):
            return "tools_changed", f"tools[{same_tools}]"
        if same_system == len(now.system) < len(earlier.system) and piece.part != "system":
            return "system_changed", "system"
        if piece.part == "tools" and same_tools <= piece.place:
            reordered = now.tool_set == earlier.tool_set
            return "tools_reordered" if reordered else "tools_changed", piece.name
        if piece.part == "system" and same_system <= piece.place:
            return "system_changed", piece.name
        if piece.part == "text":
            return "messages_changed", piece.name
        if piece.part == "dialogue":
            shared = min(piece.place + 1, len(earlier.dialogue))
            if self._same_messages < shared:
                return "messages_changed", piece.name
            if (same_spellings := common_length(now.spellings, earlier.spellings)) < shared:
                respelt = (each for each in self._dialogue() if each.place >= same_spellings)
                return "messages_respelt", next(respelt, piece).name
        return "rendered_differently", piece.name

    def _dialogue(self) -> list[PromptPiece]:
        return [piece for piece in self._now.pieces if piece.part == "dialogue"]

    def _repeated_dialogue_stop(self, earlier_fork: int) -> int:
        """Where the part of the dialogue ends that the earlier prompt already had."""
        now = self._now.digest.dialogue
        earlier = self._earlier.dialogue
        same = self._same_messages
        if self._rejoins():
            known = set(earlier)
            return max((p.stop for p in self._dialogue() if now[p.place] in known), default=0)
        stop = max((piece.stop for piece in self._dialogue() if piece.place < same), default=0)
        # An assistant's new turn is no edit. Nor is a new question after the same worked examples.
        roles = self._now.roles
        differs = same < min(len(now), len(earlier)) and roles[same] != "assistant"
        if differs and "assistant" in roles[:same] and earlier_fork != same:
            edited = (piece.stop for piece in self._dialogue() if piece.place == same)
            return max(stop, min(next(edited, 0), self._earlier.stops[-1]))
        return stop

    def _rejoins(self) -> bool:
        """Whether it holds most, or the last two, of the earlier messages after the difference."""
        own = set(self._now.digest.dialogue[self._same_messages :])
        held = [each in own for each in self._earlier.dialogue[self._same_messages + 1 :]]
        return 2 * sum(held) > len(held) or held[-2:] == [True, True]

    def _repeated_samples_stop(self, start: int) -> int:
        """The end of the run from `start` in which known text outweighs new text the most."""
        balance = 0.0
        best = float(_LEAST_SHARED_TOKENS)
        stop = 0
        first = True
        for sample in self._now.samples:
            if sample.stop > start:
                known = sample.fingerprint in self._earlier_samples
                # The first may hold the difference itself.
                balance += sample.tokens if known else 0 if first else -sample.tokens
                first = False
                if balance >= best:
                    best, stop = balance, sample.stop
        return stop
