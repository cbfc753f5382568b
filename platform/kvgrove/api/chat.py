"""OpenAI's chat completions."""

from litestar import post
from litestar.types import ASGIApp
from msgspec import Struct

from kvgrove.api import openai_common
from kvgrove.api.body import Unsupported, decode, not_supported
from kvgrove.api.context import HttpRequest
from kvgrove.api.delivery import Origin, deliver
from kvgrove.api.openai_common import CommonBody, OpenAIReply, finite_logprob, token_text
from kvgrove.intake.generation import Delta
from kvgrove.intake.limits import Limits
from kvgrove.intake.refusal import invalid, shown
from kvgrove.intake.request import InferenceRequest
from kvgrove.intake.validation import check_count
from kvgrove.prompts.conversation import Conversation, Message, Role
from kvgrove.protocol import Logprob

_UNSUPPORTED: Unsupported = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    # vLLM's extras
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    **openai_common.UNSUPPORTED,
}
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


class Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Struct, gc=False):
    role: str
    content: str | list[Part] | None = None
    refusal: str | None = None
    tool_calls: object = None
    function_call: object = None
    audio: object = None


class ChatBody(CommonBody, kw_only=True):
    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0


@post("/chat/completions")
async def create_chat_completion(request: HttpRequest) -> ASGIApp:
    return deliver(request, _translate)


def _translate(data: bytes, limits: Limits, origin: Origin) -> tuple[InferenceRequest, "ChatReply"]:
    body = decode(data, ChatBody, _UNSUPPORTED, limits)
    check_count("messages", body.messages, limits.messages, "messages")
    return _neutral_request(body), ChatReply(body, origin)


def _neutral_request(body: ChatBody) -> InferenceRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs `logprobs` to be true")
    messages = [_message(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
    return InferenceRequest(
        model=body.model,
        prompts=[Conversation(messages)],
        options=body.options(None, body.top_logprobs if body.logprobs else None),
        n=body.n,
        cache_salt=body.cache_salt,
        cache_store=body.cache_store,
        end_user=body.safety_identifier or body.user,
        deadline_seconds=body.deadline_seconds,
        system_fingerprint=body.system_fingerprint,
        spellings={"prompt": "messages", **body.spellings},
    )


def _message(message: ChatMessage, path: str) -> Message:
    if message.role in ("tool", "function"):
        raise not_supported(f"{path}.role", f"A message with the role `{message.role}`")
    if message.role not in _ROLES:
        raise invalid(
            f"{path}.role", f"must be one of {', '.join(_ROLES)}; got {shown(message.role)}"
        )
    if message.tool_calls or message.function_call or message.audio:
        name = next(n for n in ("tool_calls", "function_call", "audio") if getattr(message, n))
        raise not_supported(f"{path}.{name}")
    content = message.content
    if isinstance(content, list):
        # Nothing goes between parts, so where a client splits its text never changes the tokens.
        content = "".join(_text(part, f"{path}.content[{at}]") for at, part in enumerate(content))
    return Message(_ROLES[message.role], content or message.refusal or "")


def _text(part: Part, path: str) -> str:
    if part.type not in ("text", "refusal"):
        raise not_supported(path, f"Content of the type {shown(part.type)}")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise invalid(f"{path}.{part.type}", "is missing")
    return text


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, origin: Origin) -> None:
        super().__init__(body, origin)
        self._with_logprobs = body.logprobs

    def whole_choice(self, choice: Delta) -> object:
        return {
            "index": choice.index,
            "message": {"role": "assistant", "content": choice.text, "refusal": None},
            "logprobs": _logprobs(choice) if self._with_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def first_chunk_choices(self, delta: Delta) -> list[object]:
        # The role has a chunk to itself: the SDK counts logprobs in a choice's first chunk twice.
        role = {"role": "assistant", "content": ""}
        opening = {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
        return [opening, self.chunk_choice(delta)]

    def chunk_choice(self, delta: Delta) -> object:
        return {
            "index": delta.index,
            "delta": {"content": delta.text},
            "logprobs": _logprobs(delta) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
        }


def _logprobs(delta: Delta) -> object:
    content = [
        {**_token(entry.chosen), "top_logprobs": [_token(token) for token in entry.top]}
        for entry in delta.logprobs
    ]
    return {"content": content, "refusal": None}


def _token(token: Logprob) -> dict[str, object]:
    return {"token": token_text(token), "logprob": finite_logprob(token), "bytes": [*token.utf8]}
