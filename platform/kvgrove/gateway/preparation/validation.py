"""Checks a request's values, and turns its options into what the engine takes."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Cause, Refusal, invalid, shown
from kvgrove.gateway.request import InferenceRequest, SamplingOptions
from kvgrove.prompts.conversation import Conversation
from kvgrove.protocol import ModelInfo, Sampling
from kvgrove_tenants.directory.config import MAX_PRIORITY

# Dividing logits by less than this can overflow, and the result is greedy in any case.
_GREEDY_BELOW = 1e-5
# Templates put a name between quotes or markers without escaping it.
_TOOL_NAME = re.compile(r"[\w.:/-]+")

_Number = TypeVar("_Number", int, float)


class ServedNames:
    """The names that the model answers to. `*` stands for any text, and `?` for one character."""

    def __init__(self, names: Sequence[str], max_chars: int) -> None:
        self._names = list(dict.fromkeys(names))
        self._patterns = [name.replace("[", "[[]") for name in self._names]
        self._max_chars = max_chars

    @property
    def listed(self) -> list[str]:
        """The plain names. Without any, the wildcards, each of which matches itself."""
        return [name for name in self._names if not {"*", "?"} & set(name)] or self._names

    def check(self, model: str) -> None:
        if len(model) <= self._max_chars and any(fnmatchcase(model, p) for p in self._patterns):
            return
        raise Refusal(
            Cause.UNKNOWN_MODEL,
            f"The model {shown(model)} does not exist. "
            f"This server has {', '.join(map(repr, self._names))}.",
            "model",
        )


def check_request(request: InferenceRequest, info: ModelInfo, limits: Limits) -> None:
    """Raise a `Refusal` for the first fault. Work that grows with a prompt is left to `prepare`."""
    _check_range("n", request.n, 1, limits.choices)
    check_count("cache_salt", request.cache_salt, limits.cache_salt_chars, "characters")
    check_count(request.spelt("end_user"), request.end_user, limits.end_user_chars, "characters")
    if request.deadline_seconds is not None:
        check_deadline("deadline_seconds", request.deadline_seconds)
    _check_range("priority", request.priority, -MAX_PRIORITY, MAX_PRIORITY)
    if request.system_fingerprint not in (None, info.fingerprint):
        raise Refusal(
            Cause.WRONG_CHECKPOINT,
            f"The request is pinned to the checkpoint {shown(request.system_fingerprint)}, and "
            f"this server has {info.fingerprint!r}.",
            "system_fingerprint",
        )
    _check_prompts(request, limits)

    options = request.options
    _check_range("temperature", options.temperature, 0, 2)
    _check_range("top_p", options.top_p, 0, 1)
    _check_range("min_p", options.min_p, 0, 1)
    _check_range("presence_penalty", options.presence_penalty, -2, 2)
    _check_range("frequency_penalty", options.frequency_penalty, -2, 2)
    _check_range(request.spelt("repetition_penalty"), options.repetition_penalty, 0.01, 100)
    if options.top_k is not None and options.top_k < -1:
        raise invalid("top_k", f"must be positive, or 0 or -1 for off; got {shown(options.top_k)}")
    if options.max_tokens is not None and options.max_tokens < 1 and not request.prompt_only:
        problem = f"must be at least 1; got {shown(options.max_tokens)}"
        raise invalid(request.spelt("max_tokens"), problem)
    _check_range("seed", options.seed, -(2**63), 2**64 - 1)
    _check_range(request.spelt("top_logprobs"), options.top_logprobs, 0, limits.top_logprobs)

    check_count(request.spelt("stop"), options.stop, limits.stop_strings, "strings")
    for stop in options.stop:
        check_count(request.spelt("stop"), stop, limits.stop_chars, "characters in one string")
    check_count("stop_token_ids", options.stop_token_ids, limits.stop_token_ids, "ids")
    check_token_ids("stop_token_ids", options.stop_token_ids, info)
    check_count("logit_bias", options.logit_bias, limits.logit_biases, "entries")
    check_token_ids("logit_bias", options.logit_bias, info)
    for bias in options.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def check_deadline(param: str, seconds: float) -> None:
    if not seconds > 0:
        raise invalid(param, f"must be a number of seconds above 0; got {shown(seconds)}")


def check_token_ids(param: str, token_ids: Collection[int], info: ModelInfo) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < info.vocab_size:
            raise invalid(
                param,
                f"holds the token id {shown(token_id)}, which is outside the model's vocabulary "
                f"of 0 to {info.vocab_size - 1}",
            )


def sampling_for(
    options: SamplingOptions, choice: int, room_tokens: int, info: ModelInfo
) -> Sampling:
    """The engine's settings for one choice of a checked request whose prompt fits."""
    defaults = info.sampling_defaults
    suppressed = {each: -100.0 for each in defaults.suppress_tokens if 0 <= each < info.vocab_size}
    temperature = _given_or(options.temperature, defaults.temperature)
    top_p = _given_or(options.top_p, defaults.top_p)
    top_k = _given_or(options.top_k, defaults.top_k)
    greedy = temperature < _GREEDY_BELOW or top_p == 0
    return Sampling(
        max_tokens=min(
            options.max_tokens or options.default_max_tokens or room_tokens, room_tokens
        ),
        seed=_choice_seed(options.seed, choice),
        temperature=0.0 if greedy else temperature,
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < info.vocab_size else 0,
        min_p=_given_or(options.min_p, defaults.min_p),
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=_given_or(options.repetition_penalty, defaults.repetition_penalty),
        logit_bias=suppressed | options.logit_bias,
        top_logprobs=options.top_logprobs,
        stop=tuple(stop for stop in options.stop if stop),
        stop_token_ids=options.stop_token_ids,
        ignore_eos=options.ignore_eos,
    )


def _given_or(value: _Number | None, default: _Number) -> _Number:
    return default if value is None else value


def _choice_seed(seed: int | None, choice: int) -> int:
    if seed is None:
        return secrets.randbits(64)
    # Hashed, not added: choice 1 of seed 7 must not repeat choice 0 of seed 8.
    return int.from_bytes(hashlib.blake2b(b"%d/%d" % (seed, choice), digest_size=8).digest())


def _check_prompts(request: InferenceRequest, limits: Limits) -> None:
    param = request.spelt("prompt")
    check_count(param, request.prompts, limits.prompts, "prompts")
    sequences = len(request.prompts) * request.n
    if sequences > limits.sequences:
        raise invalid(
            "n",
            f"of {request.n} for {len(request.prompts)} prompts asks for {sequences} choices; "
            f"the limit is {limits.sequences}",
        )
    if not request.prompts:
        raise invalid(param, "must not be empty")
    for prompt in request.prompts:
        if not (prompt.messages if isinstance(prompt, Conversation) else prompt):
            raise invalid(param, "must not be empty")
        if isinstance(prompt, Conversation):
            _check_tools(prompt, request, limits)


def _check_tools(conversation: Conversation, request: InferenceRequest, limits: Limits) -> None:
    param, choice_param = request.spelt("tools"), request.spelt("tool_choice")
    tools, choice = conversation.tools, conversation.tool_choice
    if len(tools) > limits.tools:
        raise invalid(param, f"has {len(tools)} tools; the limit is {limits.tools}")
    names: set[str] = set()
    for index, tool in enumerate(tools):
        if len(tool.name) > limits.tool_name_chars or not _TOOL_NAME.fullmatch(tool.name):
            raise invalid(
                f"{param}[{index}]",
                f"has the name {shown(tool.name)}; a name is 1 to {limits.tool_name_chars} "
                "letters, digits and any of _ - . : /",
            )
        if tool.name in names:
            raise invalid(f"{param}[{index}]", f"repeats the name {shown(tool.name)}")
        names.add(tool.name)
    for name in choice.names:
        if name not in names:
            raise invalid(choice_param, f"names the tool {shown(name)}, which is not in `{param}`")
    if choice.mode == "required" and not tools:
        raise invalid(choice_param, f"requires a call, and there are no `{param}`")
    if conversation.continues_last and (choice.mode == "required" or conversation.json_format):
        raise invalid(
            choice_param if choice.mode == "required" else request.spelt("json_format"),
            "shapes a whole reply, so it cannot be used to continue an assistant's message",
        )


def _check_range(param: str, value: float | None, lowest: float, highest: float) -> None:
    if value is not None and not lowest <= value <= highest:
        raise invalid(param, f"must be between {lowest} and {highest}; got {shown(value)}")


def check_count(param: str, items: Collection[object], limit: int, unit: str) -> None:
    if len(items) > limit:
        raise invalid(param, f"has {len(items)} {unit}; the limit is {limit}")
