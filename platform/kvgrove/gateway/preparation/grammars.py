"""Writes the grammars that requests need, and refuses a schema that cannot be enforced.

Compiling a schema can take seconds, so it has threads of its own, which tenants share by weight.
"""

import asyncio
import hashlib
import threading
from functools import partial

from cachetools import LRUCache
from msgspec.structs import replace

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.prepare import PreparedRequest
from kvgrove.gateway.preparation.replies import ReplyPlan
from kvgrove.gateway.refusal import Cause, Refusal, invalid
from kvgrove.guidance import compile_grammar, token_trie
from kvgrove.prompts.replies.grammar import write_grammar
from kvgrove.prompts.replies.schema_problems import CompileError
from kvgrove.prompts.replies.schemas import SchemaError
from kvgrove.protocol import Grammar
from kvgrove.system.fair_executor import FairExecutor
from kvgrove.system.machine import usable_cores
from kvgrove_tenants.directory.callers import Caller

_REMEMBERED_GRAMMARS = 16_384


def needs_grammar(prepared: PreparedRequest) -> bool:
    shape = prepared.prompts[0].shape
    return shape is not None and shape.enforced


class GrammarWriter:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._executor = FairExecutor(max(usable_cores() // 8, 1))  # the engine needs the cores
        # Whether a grammar compiles does not depend on the vocabulary, so single bytes serve.
        self._trie = token_trie([*(bytes([byte]) for byte in range(256)), b""], [256], list)
        self._compiled: LRUCache[bytes, None] = LRUCache(_REMEMBERED_GRAMMARS)  # by fingerprint
        self._lock = threading.Lock()

    async def add_to(self, prepared: PreparedRequest, caller: Caller) -> PreparedRequest:
        """The request with its grammar, if it needs one. Raises `Refusal`."""
        prompt = prepared.prompts[0]  # a chat has no other
        if prompt.plan is None or not needs_grammar(prepared):
            return prepared
        work = partial(self.write, prompt.plan, caller.prompt_hash_key)
        job = self._executor.submit(caller.tenant_id, caller.config.weight, work)
        grammar = await asyncio.wrap_future(job)
        tokens = prepared.submitted_tokens + len(prompt.choices) * len(grammar.source)
        if tokens > self._limits.submitted_tokens:
            raise invalid(
                "n",
                f"of {len(prompt.choices)} times the prompt's tokens, stops, biases and schemas is "
                f"{tokens}; the limit is {self._limits.submitted_tokens}",
            )
        choices = [replace(choice, grammar=grammar) for choice in prompt.choices]
        prompts = [replace(prompt, choices=choices)]
        return replace(prepared, prompts=prompts, submitted_tokens=tokens)

    def write(self, plan: ReplyPlan, caller_key: bytes) -> Grammar:
        """Write a reply's grammar. Safe to call from several threads. Raises `Refusal`."""
        check = partial(self._check, caller_key)
        try:
            source = write_grammar(
                plan.conversation, plan.shape, plan.model_reasons, check, self._limits.grammar_chars
            )
        except SchemaError as error:
            raise _refusal(error, plan) from None
        return Grammar(_fingerprint(source, caller_key), source)

    def _check(self, caller_key: bytes, source: str) -> None:
        fingerprint = _fingerprint(source, caller_key)
        with self._lock:
            is_known = fingerprint in self._compiled
        if not is_known and (error := compile_grammar(self._trie, source).get_error()):
            raise CompileError(error)
        with self._lock:
            self._compiled[fingerprint] = None


def _fingerprint(source: str, caller_key: bytes) -> bytes:
    return hashlib.blake2b(source.encode(), key=caller_key, digest_size=16).digest()


def _refusal(error: SchemaError, plan: ReplyPlan) -> Refusal:
    param = plan.format_param if plan.conversation.json_format else plan.tools_param
    if error.tool_index is not None:
        param = f"{plan.tools_param}[{error.tool_index}]"
    problem = str(error)
    if error.path:
        problem = f"at `{error.path}`, {problem}"
    problem = problem[0].upper() + problem[1:]
    message = f"`{param}` has a schema that cannot be enforced. {problem}."
    return Refusal(Cause.INVALID_VALUE, message, param)
