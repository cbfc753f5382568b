"""A prompt as keyed hashes, which say whether two prompts agree and nothing of what they hold."""

import heapq
import json
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from kvgrove.prompts.canonical import respaced
from kvgrove.prompts.conversation import Conversation, Message, Rendered
from kvgrove.prompts.templates.layout import definition
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import TOKEN_BYTES, Tokens, as_tokens

Hashes: TypeAlias = "array[int]"
# The dialogue is every message after the opening system messages. A raw prompt is all `text`.
Part = Literal["system", "tools", "dialogue", "text"]

_SAMPLES = 64
_ENDING_TOKENS = (16, 8, 4, 2, 1)  # the lengths at which the end of a reply is hashed
_CLOSING_TOKENS = 16  # at most this many close a message: a call's closing tag, the end of turn
# Over one byte of each token. A phrase ends by its content, so an insertion shifts no later one.
_PHRASE = re.compile(b".{3,31}?[%s]|.{1,32}" % re.escape(bytes(range(0, 256, 8))), re.DOTALL)


class PromptDigest(Struct, frozen=True, kw_only=True):
    """A prompt's keyed hashes, which are all that is kept of it."""

    namespace: int
    prefixes: Hashes  # of the tokens up to each of `stops`
    stops: Tokens
    # The length and hash of all but the last token, which may merge with the start of the reply.
    whole_tokens: int
    whole: int
    system: Hashes
    tools: Hashes  # as they are spelt, in the prompt's order
    tool_set: int  # whatever their order and spelling
    dialogue: Hashes  # whatever the spacing of JSON and the call ids
    spellings: Hashes  # of the dialogue, with those
    samples: Hashes

    @property
    def size(self) -> int:
        lists = (self.prefixes, self.system, self.tools, self.dialogue, self.spellings)
        return len(self.samples) + sum(map(len, lists))


class ReplyEnding(NamedTuple):
    """A fingerprint of a reply's end, which is all that is kept of it."""

    stop: int  # the length of the prompt and the reply together
    suffixes: Hashes  # of its last tokens, at several lengths


class PromptPiece(NamedTuple):
    part: Part
    place: int  # in the digest's list for that part
    name: str  # as the client knows it
    role: str
    start: int
    stop: int


class Sample(NamedTuple):
    """A tool, or a phrase of the opening text, that is recognised wherever it stands."""

    fingerprint: int
    stop: int
    tokens: float  # its own, and those of the phrases that it stands for


class Fingerprints:
    """One request's prompt. It holds the tokens, so only its `digest` may be kept."""

    def __init__(
        self,
        conversation: Conversation | None,
        rendered: Rendered,
        key: bytes,
        namespace: Namespace,
        canonical: bool,
    ) -> None:
        self._keyed = blake2b(ascii(tuple(namespace)).encode(), key=key, digest_size=8)
        self._tokens = as_tokens(rendered.token_ids).tobytes()
        self.tokens = len(rendered.token_ids)
        chat = conversation or Conversation([])
        roles = [message.role for message in chat.messages]
        opening = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
        system, dialogue = chat.messages[:opening], chat.messages[opening:]
        self.roles = roles[opening:]
        self.dropped_reasoning = {index - opening for index in rendered.dropped_reasoning}

        printed = [span.index for span in rendered.spans if span.kind == "tool"]
        order = list(dict.fromkeys([*printed, *range(len(chat.tools))]))
        definitions = [definition(chat.tools[index]) for index in order]
        tools = [self._hash("tool", json.dumps(each, sort_keys=True)) for each in definitions]
        spelt = tools if canonical else [self._hash("tool", json.dumps(d)) for d in definitions]

        self.pieces = list(_chat_pieces(chat, rendered, opening)) or _text_pieces(self.tokens)
        self.samples = sorted(self._samples(tools), key=lambda sample: sample.stop)
        self.digest = PromptDigest(
            namespace=self._hash("namespace"),
            prefixes=array("Q", self._prefixes(piece.stop for piece in self.pieces)),
            stops=as_tokens(piece.stop for piece in self.pieces),
            whole_tokens=self.tokens - 1,
            whole=next(self._prefixes([self.tokens - 1])),
            system=array("Q", (self._hash("system", each.content) for each in system)),
            tools=array("Q", spelt),
            tool_set=self._hash("tools", str(sorted(tools))),
            dialogue=array("Q", map(self._meaning, dialogue)),
            spellings=array("Q", (0 if canonical else self._spelling(m) for m in dialogue)),
            samples=array("Q", (sample.fingerprint for sample in self.samples)),
        )
        self.dialogue_prefixes = list(self._dialogue_prefixes())

    def extends(self, earlier: PromptDigest) -> bool:
        """Whether the prompt begins with all of another, up to the end of its last message."""
        return next(self._prefixes([earlier.stops[-1]])) == earlier.prefixes[-1]

    def keeps_reply_opening(self, earlier: PromptDigest) -> bool:
        """Whether the prompt also has what the template printed after that one's last message."""
        return next(self._prefixes([earlier.whole_tokens])) == earlier.whole

    def reply_ending(self, output: Tokens) -> ReplyEnding:
        """The fingerprint of a reply to this prompt."""
        suffixes = (self._suffix(output[-length:].tobytes()) for length in _ENDING_TOKENS)
        return ReplyEnding(self.tokens + len(output), array("Q", suffixes))

    def moves_reply(self, piece: PromptPiece, ending: ReplyEnding) -> bool:
        """Whether the message ends as that reply did, but at another offset."""
        for stop in range(piece.stop, min(piece.stop + _CLOSING_TOKENS, self.tokens) + 1):
            length = next(each for each in _ENDING_TOKENS if each <= stop - piece.start)
            suffix = self._tokens[(stop - length) * TOKEN_BYTES : stop * TOKEN_BYTES]
            if stop - length < piece.stop and self._suffix(suffix) in ending.suffixes:
                return stop != ending.stop
        return False

    def _suffix(self, tokens: bytes) -> int:
        return self._hash("suffix", tokens.hex())

    def _hash(self, *texts: str) -> int:
        state = self._keyed.copy()
        for text in texts:
            state.update(b"%d:%s" % (len(text), text.encode(errors="surrogatepass")))
        return int.from_bytes(state.digest())

    def _meaning(self, message: Message) -> int:
        content = respaced(message.content) if message.role == "tool" else message.content
        calls = (text for c in message.tool_calls for text in (c.name, respaced(c.arguments)))
        return self._hash(message.role, content, *calls)

    def _spelling(self, message: Message) -> int:
        if message.role == "tool":
            return self._hash(message.content, message.tool_call_id)
        return self._hash(*(call.id for call in message.tool_calls))

    def _prefixes(self, stops: Iterable[int]) -> Iterator[int]:
        state = self._keyed.copy()
        start = 0
        state.update(b"prefix")
        for stop in stops:
            state.update(self._tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES])
            start = stop
            yield int.from_bytes(state.digest())

    def _dialogue_prefixes(self) -> Iterator[int]:
        state = self._keyed.copy()
        state.update(b"dialogue")
        for fingerprint in self.digest.dialogue:
            state.update(fingerprint.to_bytes(8))
            yield int.from_bytes(state.digest())

    def _samples(self, tools: list[int]) -> Iterator[Sample]:
        """The phrases with the lowest checksums. Prompts that share text pick the same ones."""
        runs = []
        for piece in self.pieces:
            if piece.part == "tools":
                yield Sample(tools[piece.place], piece.stop, piece.stop - piece.start)
            elif piece.part == "text":
                runs = [(0, self.tokens)]
            elif piece.part == "system" or piece.place == 0:
                runs.append((piece.start, piece.stop))
        low_bytes = self._tokens[::TOKEN_BYTES]
        phrases = [found for run in runs for found in _PHRASE.finditer(low_bytes, *run)]
        picked = heapq.nsmallest(_SAMPLES, phrases, key=lambda found: zlib.crc32(found[0]))
        for found in picked:
            start, stop = found.span()
            phrase = self._tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES].hex()
            tokens = (stop - start) * len(phrases) / len(picked)
            yield Sample(self._hash("phrase", phrase), stop, tokens)


def _chat_pieces(chat: Conversation, rendered: Rendered, opening: int) -> Iterator[PromptPiece]:
    tools = 0
    for span in rendered.spans:
        if span.kind == "tool":
            yield PromptPiece("tools", tools, f"tools[{span.index}]", "", span.start, span.stop)
            tools += 1
            continue
        message = chat.messages[span.index]
        name = message.source or f"messages[{span.index}]"
        if span.index < opening:
            yield PromptPiece("system", span.index, name, message.role, span.start, span.stop)
        else:
            yield PromptPiece(
                "dialogue", span.index - opening, name, message.role, span.start, span.stop
            )


def _text_pieces(tokens: int) -> list[PromptPiece]:
    """Split text into pieces.

    Each is an eighth of what precedes it, so even a long prompt has few.
    """
    pieces: list[PromptPiece] = []
    start = 0
    while start < tokens:
        stop = min(start + max(start // 8, 4), tokens)
        pieces.append(PromptPiece("text", len(pieces), "prompt", "", start, stop))
        start = stop
    return pieces
