"""Settles how a chat's reply is read and what it may be, and refuses a schema that cannot hold."""

import hashlib
import threading
from collections import OrderedDict
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.guidance import compile_grammar, token_trie
from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import Cause, Refusal, invalid
from kvgrove.intake.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.replies.formats import ReplyShape, probe, reply_shape
from kvgrove.prompts.replies.grammar import needs_grammar, write_grammar
from kvgrove.prompts.replies.schemas import SchemaError, plain_problem
from kvgrove.protocol import Grammar

_PROMPT_END_TOKENS = 16
_REMEMBERED_GRAMMARS = 16_384


class ReplyPlan(Struct, frozen=True):
    shape: ReplyShape
    grammar: Grammar | None = None


class ReplyPlanner:
    """For one model. Safe to call from several threads."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._model = probe(renderer)
        # Whether a grammar compiles does not depend on the vocabulary, so single bytes serve.
        self._trie = token_trie([*(bytes([byte]) for byte in range(256)), b""], [256], list)
        self._sound: OrderedDict[bytes, None] = OrderedDict()  # fingerprints, oldest first
        self._lock = threading.Lock()

    def plan(
        self,
        request: InferenceRequest,
        conversation: Conversation,
        token_ids: list[int],
        caller_key: bytes,
        limits: Limits,
    ) -> ReplyPlan:
        prompt_end = self._renderer.decode(token_ids[-_PROMPT_END_TOKENS:])
        shape = reply_shape(self._model, conversation, prompt_end)
        if shape.names and self._model.calls is None and conversation.tool_choice.mode == "auto":
            raise Refusal(
                Cause.UNSUPPORTED,
                "This model's chat template writes tool calls in a format that the server cannot "
                "read. Force a call, or start the server with a --chat-template in the Hermes, "
                "Llama 3 or Mistral format.",
                request.spelt("tools"),
            )
        if not needs_grammar(conversation, shape):
            return ReplyPlan(shape)
        checked_chars = 0

        def check_part(source: str) -> None:
            nonlocal checked_chars
            checked_chars += len(source)
            _check_size(checked_chars, limits)
            self._checked(source, caller_key)

        try:
            source = write_grammar(conversation, shape, self._model.reasons, check_part)
            _check_size(len(source), limits)
            return ReplyPlan(replace(shape, enforced=True), self._checked(source, caller_key))
        except SchemaError as error:
            param = request.spelt("json_format" if conversation.json_format else "tools")
            if error.tool_index is not None:
                param = f"{request.spelt('tools')}[{error.tool_index}]"
            raise invalid(param, f"has a schema that cannot be enforced: {error}") from None

    def _checked(self, source: str, caller_key: bytes) -> Grammar:
        fingerprint = hashlib.blake2b(source.encode(), key=caller_key, digest_size=16).digest()
        with self._lock:
            is_known = fingerprint in self._sound
        if not is_known and (error := compile_grammar(self._trie, source).get_error()):
            raise SchemaError(plain_problem(error))
        with self._lock:
            self._sound[fingerprint] = None
            self._sound.move_to_end(fingerprint)
            if len(self._sound) > _REMEMBERED_GRAMMARS:
                self._sound.popitem(last=False)
        return Grammar(fingerprint, source)


@lru_cache(maxsize=1)
def planner_for(renderer: Renderer) -> ReplyPlanner:
    return ReplyPlanner(renderer)


def _check_size(chars: int, limits: Limits) -> None:
    if chars > limits.grammar_chars:
        raise SchemaError(
            f"the request's schemas have at least {chars} characters; the limit is "
            f"{limits.grammar_chars}"
        )
