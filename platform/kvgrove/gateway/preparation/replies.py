"""Settles how a chat's reply is read, and whether a grammar must guide it."""

from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.request import InferenceRequest
from kvgrove.prompts.conversation import Conversation
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.replies.formats import probe, reply_shape
from kvgrove.prompts.replies.grammar import needs_grammar
from kvgrove.protocol import Sampling
from kvgrove.reply_parser.shape import ReplyShape

_PROMPT_END_TOKENS = 40


class ReplyPlan(Struct, frozen=True):
    """How one chat's reply is read. If its shape is `enforced`, a grammar is made from this."""

    conversation: Conversation
    shape: ReplyShape
    model_reasons: bool
    # The dialect's names for the fields that hold schemas.
    tools_param: str
    format_param: str

    def applied_to(self, sampling: Sampling) -> Sampling:
        shape = self.shape
        may_end_early = shape.names or shape.stop or shape.turn_ends
        if may_end_early or shape.thinking_token_budget is not None:
            sampling = replace(sampling, reply=shape, stop=shape.stop)
        if self.conversation.tool_choice.mode == "required":
            sampling = replace(sampling, stop_token_ids=())
        return sampling


class ReplyPlanner:
    """Plans the replies of one model. Safe to call from several threads."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._model = probe(renderer)

    def plan(
        self, request: InferenceRequest, conversation: Conversation, token_ids: list[int]
    ) -> ReplyPlan:
        prompt_end = self._renderer.decode(token_ids[-_PROMPT_END_TOKENS:])
        shape = reply_shape(self._model, conversation, prompt_end)
        if shape.names and self._model.calls is None:
            raise Refusal(
                Cause.UNSUPPORTED,
                "This model's chat template writes tool calls in a format that the server cannot "
                "read. Send no tools, or start the server with a --chat-template in a format "
                "that it knows, such as Hermes.",
                request.spelt("tools"),
            )
        options = request.options
        is_forced_call = conversation.tool_choice.mode == "required"
        # A grammar ends JSON and forced calls by itself.
        is_free_text = not is_forced_call and conversation.json_format is None
        shape = replace(
            shape,
            turn_ends=self._renderer.end_texts if is_free_text and not options.ignore_eos else (),
            # A stop could only keep the client from the call that it was promised.
            stop=() if is_forced_call else tuple(filter(None, options.stop)),
            ends_at_tool_response=not options.ignore_eos,
            thinking_token_budget=options.thinking_token_budget,
        )
        # A benchmark's fixed length counts for more than keeping calls out of text.
        runs_to_limit = options.ignore_eos and not shape.names and not conversation.json_format
        if not runs_to_limit and needs_grammar(conversation, shape):
            shape = replace(shape, enforced=True)
        params = request.spelt("tools"), request.spelt("json_format")
        return ReplyPlan(conversation, shape, self._model.reasons, *params)


@lru_cache(maxsize=1)
def planner_for(renderer: Renderer) -> ReplyPlanner:
    return ReplyPlanner(renderer)
