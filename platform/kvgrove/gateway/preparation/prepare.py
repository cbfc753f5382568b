"""Turns a checked request into what the worker takes. It is slow, so it runs in a thread."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, field

from kvgrove.cluster.dispatch import Route
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.preparation.caching import caching_for, with_snapshots
from kvgrove.gateway.preparation.lengths import (
    ContextLimit,
    check_length,
    most_choice_tokens,
    reply_too_large,
    size_bytes,
    too_long,
)
from kvgrove.gateway.preparation.replies import ReplyPlan, planner_for
from kvgrove.gateway.preparation.validation import check_token_ids, sampling_for
from kvgrove.gateway.refusal import Cause, Refusal, TooLong, invalid, shown
from kvgrove.gateway.request import InferenceRequest, Prompt, WarmupPrefix
from kvgrove.prompts.conversation import Conversation, Rendered
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.protocol import Caching, ModelInfo, Sampling
from kvgrove.reply_parser.shape import ReplyShape
from kvgrove_tenants.directory.callers import Caller, end_user_hash


class PreparedPrompt(Struct, frozen=True):
    rendered: Rendered
    conversation: Conversation | None  # without one, the output continues the prompt's text
    caching: Caching
    echo: str  # what precedes the output in each choice
    choices: list[Sampling]
    plan: ReplyPlan | None = None  # without one, the output is all text
    route: Route = field(default_factory=Route)

    @property
    def token_ids(self) -> list[int]:
        return self.rendered.token_ids

    @property
    def shape(self) -> ReplyShape | None:
        return self.plan.shape if self.plan else None


class PreparedRequest(Struct, frozen=True, kw_only=True):
    model: str
    prompts: list[PreparedPrompt]
    prompt_param: str
    submitted_tokens: int  # the size of what the worker is sent: each choice carries its prompt
    clamped_to_tokens: int | None  # the lowest limit put in place of the client's `max_tokens`
    priority: int = 0
    end_user: str = ""  # hashed

    @property
    def choices_per_prompt(self) -> int:
        return len(self.prompts[0].choices)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def max_output_tokens(self) -> int:
        return sum(choice.max_tokens for prompt in self.prompts for choice in prompt.choices)


def prepare(
    request: InferenceRequest,
    renderer: Renderer,
    info: ModelInfo,
    limits: Limits,
    caller: Caller,
    context: ContextLimit,
) -> PreparedRequest:
    param, options = request.spelt("prompt"), request.options
    option_tokens = (
        len(options.logit_bias) + len(options.stop_token_ids) + sum(map(len, options.stop))
    )
    prompts, clamps = [], []
    submitted_tokens = echoed_chars = 0
    for prompt in request.prompts:
        rendered = render(prompt, param, renderer, caller, context, stores=request.cache_store)
        token_ids = rendered.token_ids
        check_token_ids(param, token_ids, info)
        room_tokens, is_clamped = _reply_room(request, len(token_ids), limits, caller, context)
        if is_clamped:
            clamps.append(room_tokens)
        conversation = plan = None
        if isinstance(prompt, WarmupPrefix):
            conversation = prompt.conversation
        elif isinstance(prompt, Conversation):
            conversation = prompt
            if not request.prompt_only:
                plan = planner_for(renderer).plan(request, conversation, token_ids)
        submitted_tokens += request.n * (len(token_ids) + option_tokens)
        if submitted_tokens > limits.submitted_tokens:
            raise invalid(
                "n",
                f"of {request.n} times the prompts' tokens, stops and biases is at least "
                f"{submitted_tokens}; the limit is {limits.submitted_tokens}",
            )
        echo = ""
        if request.echo:
            echo = prompt if isinstance(prompt, str) else renderer.decode(token_ids)
            echoed_chars += request.n * len(echo)
            if echoed_chars > limits.echoed_chars:
                raise invalid(
                    "echo",
                    f"would repeat at least {echoed_chars} characters in all choices together; "
                    f"the limit is {limits.echoed_chars}",
                )
        choices = [sampling_for(options, each, room_tokens, info) for each in range(request.n)]
        if plan is not None:
            choices = list(map(plan.applied_to, choices))
        caching = caching_for(request, prompt, rendered, caller.config, info)
        if info.state is not None:
            caching = with_snapshots(caching, request, prompt, rendered, renderer, caller.tenant_id)
        route = Route(is_warmup=isinstance(prompt, WarmupPrefix))
        prompts.append(PreparedPrompt(rendered, conversation, caching, echo, choices, plan, route))
    return PreparedRequest(
        model=request.model,
        prompts=prompts,
        prompt_param=param,
        submitted_tokens=submitted_tokens,
        clamped_to_tokens=min(clamps, default=None),
        priority=request.priority,
        end_user=end_user_hash(caller, request.end_user),
    )


def _reply_room(
    request: InferenceRequest,
    prompt_tokens: int,
    limits: Limits,
    caller: Caller,
    context: ContextLimit,
) -> tuple[int, bool]:
    """The most tokens that a choice may have, and whether the client is told of that limit."""
    if request.prompt_only:
        return 0, False
    options = request.options
    room_tokens = context.tokens - prompt_tokens
    overflows = (options.max_tokens or 0) > room_tokens
    if overflows and caller.config.on_overflow == "refuse":
        raise _overflow(request, prompt_tokens, context)
    if request.whole_reply:
        most_tokens = most_choice_tokens(request, limits)
        wanted_tokens = options.max_tokens or options.default_max_tokens or room_tokens
        wanted_tokens = min(wanted_tokens, room_tokens)
        if wanted_tokens > most_tokens:
            if options.max_tokens:
                raise reply_too_large(request, wanted_tokens, limits)
            return most_tokens, True
    return room_tokens, overflows


def count_tokens(
    request: InferenceRequest,
    renderer: Renderer,
    limits: Limits,
    caller: Caller,
    context: ContextLimit,
) -> int:
    """The prompt tokens that `prepare` would find.

    Clients count to learn how much to cut, so text that is cheap to tokenise may pass the context.
    """
    most_tokens, param = max(limits.counted_tokens, context.tokens), request.spelt("prompt")
    counted = ContextLimit(most_tokens, f"At most {most_tokens} tokens can be counted")

    def check_text(text: str) -> None:
        is_cheap = size_bytes(text) <= limits.counted_bytes
        check_length(text, param, renderer, counted if is_cheap else context)

    tokens = 0
    for prompt in request.prompts:
        rendered = _tokenise(prompt, param, renderer, caller, check_text, request.cache_store)
        _check_tokens(rendered, param, counted)
        tokens += len(rendered.token_ids)
    return tokens


def render(
    prompt: Prompt,
    param: str,
    renderer: Renderer,
    caller: Caller,
    context: ContextLimit,
    *,
    stores: bool = True,
) -> Rendered:
    """A prompt that leaves room for a reply, or a `Refusal`."""
    check_text = partial(check_length, param=param, renderer=renderer, context=context)
    rendered = _tokenise(prompt, param, renderer, caller, check_text, stores)
    _check_tokens(rendered, param, context)
    return rendered


def _check_tokens(rendered: Rendered, param: str, context: ContextLimit) -> None:
    if not (tokens := len(rendered.token_ids)):
        raise invalid(param, "must not be empty, and this one has no tokens")
    if tokens >= context.tokens:
        raise too_long(tokens, f"{tokens} tokens", param, context)


def _tokenise(
    prompt: Prompt,
    param: str,
    renderer: Renderer,
    caller: Caller,
    check_text: Callable[[str], None],
    stores: bool,
) -> Rendered:
    """`check_text` sees the prompt's text before it is tokenised, and may raise."""
    if isinstance(prompt, list):
        return Rendered(prompt)
    if isinstance(prompt, WarmupPrefix):
        return prompt.rendered
    try:
        if isinstance(prompt, str):
            check_text(prompt)
            return Rendered(renderer.text(prompt))
        key, canonical = caller.prompt_hash_key, caller.config.canonical_tools
        tenant_id = caller.tenant_id if stores else ""
        return renderer.render(prompt, key, canonical, tenant_id, check_text)
    except PromptError as error:
        raise Refusal(Cause.INVALID_VALUE, str(error), param) from error


def _overflow(request: InferenceRequest, prompt_tokens: int, context: ContextLimit) -> Refusal:
    param, limit_param = request.spelt("prompt"), request.spelt("max_tokens")
    max_tokens = request.options.max_tokens or 0
    return TooLong(
        f"{context.statement}. The prompt has {prompt_tokens} tokens and `{limit_param}` asks "
        f"for {shown(max_tokens)} more. Shorten `{param}`, or lower "
        f"`{limit_param}` to {context.tokens - prompt_tokens}.",
        param,
        prompt_tokens,
        max(context.tokens - max_tokens, 0),
    )
