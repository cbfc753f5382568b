"""The example tenants and their habits. Sizes are in tokens, so any model tells the same story."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

POOL_TOKENS = 3072
HABITS = {
    "support-agent": "Takes turns among three long conversations, with nothing to protect them",
    "bulk-import": "Floods the cache with documents that never come again",
    "news-bot": "Has a clock at the top of its system prompt",
    "code-helper": "Uses sessions, which lease its conversation",
    "faq-widget": "Has pinned its system prompt",
}

_TERMS: dict[str, dict[str, object]] = {"bulk-import": {"max_concurrent_requests": 1}}
_PRICES = {"input_price": 0.2, "cached_input_price": 0.02, "output_price": 0.8}
_NOUNS = ("order", "parcel", "refund", "invoice", "address", "account", "voucher", "delivery")
_VERBS = ("check", "confirm", "update", "cancel", "record", "explain", "approve", "review")
_TURNS = 6
_REPLY_TOKENS = 8
_UNPACED_ROUNDS = 6  # these fill the pool
_LEAST_REST_SECONDS = 0.4

Message = dict[str, str]


class DemoError(Exception):
    """The message is fit to show."""


@dataclass(slots=True)
class _Conversation:
    turns_left: int = 0
    session_id: str = ""
    messages: list[Message] = field(default_factory=list)


class DemoTraffic:
    def __init__(self, http: httpx.AsyncClient, keys: dict[str, str]) -> None:
        self._http = http
        self._keys = keys
        self._model = ""
        self._random = random.Random(0)
        self._sentence_tokens = 1.0
        self._systems: dict[str, str] = {}
        self._customers = [_Conversation() for _ in range(3)]
        self._coder = _Conversation()

    @classmethod
    async def onboard(cls, http: httpx.AsyncClient, admin_key: str) -> Self:
        keys = {}
        await _call(http, admin_key, "/admin/plans", {"name": "standard", **_PRICES})
        for name in HABITS:
            config = {"name": name, "plan": "standard", **_TERMS.get(name, {})}
            keys[name] = (await _call(http, admin_key, "/admin/tenants", config))["api_key"]
        traffic = cls(http, keys)
        await traffic._prepare()
        return traffic

    async def _prepare(self) -> None:
        http, key = self._http, self._keys["faq-widget"]
        self._model = (await _call(http, key, "/v1/models"))["data"][0]["id"]
        sample = {"model": self._model, "messages": [_user(self._prose(100))]}
        counted = await _call(http, key, "/v1/messages/count_tokens", sample)
        self._sentence_tokens = counted["input_tokens"] / 100
        self._systems = {name: self._prose(200) for name in HABITS}
        pinned = {"system": self._systems["faq-widget"], "pin": True}
        await _call(http, key, "/v1/warmup", {"name": "faq", "prompts": [pinned]})

    async def run(self) -> None:
        """It rests for as long as each request took, so a slow machine stays usable."""
        for number in itertools.count():
            for habit in (self._support, self._ask_faq, self._flood, self._code, self._tell_news):
                start = time.monotonic()
                await habit(number)
                if number >= _UNPACED_ROUNDS:
                    await asyncio.sleep(max(time.monotonic() - start, _LEAST_REST_SECONDS))

    async def _support(self, number: int) -> None:
        await self._converse("support-agent", self._customers[number % 3], opening_tokens=240)

    async def _code(self, number: int) -> None:
        if not self._coder.turns_left:
            if self._coder.session_id:
                path = f"/v1/sessions/{self._coder.session_id}"
                await _send(self._http, self._keys["code-helper"], "DELETE", path)
            self._coder.session_id = f"task-{number}"
        await self._converse("code-helper", self._coder, opening_tokens=60)

    async def _ask_faq(self, number: int) -> None:
        await self._chat("faq-widget", [_system(self._systems["faq-widget"]), self._question()])

    async def _tell_news(self, number: int) -> None:
        system = f"It is {time.strftime('%H:%M:%S')}, update {number}. {self._systems['news-bot']}"
        await self._chat("news-bot", [_system(system), self._question()])

    async def _flood(self, number: int) -> None:
        """Now and then it sends two at once, and its quota refuses one."""
        documents = [self._prose(400) for _ in range(2 if number % 4 == 3 else 1)]
        await asyncio.gather(*(self._chat("bulk-import", [_user(each)]) for each in documents))

    async def _converse(self, tenant: str, talk: _Conversation, opening_tokens: int) -> None:
        if talk.turns_left:
            talk.messages.append(self._question())
        else:
            talk.turns_left = _TURNS
            talk.messages = [_system(self._systems[tenant]), _user(self._prose(opening_tokens))]
        reply = await self._chat(tenant, talk.messages, talk.session_id)
        talk.messages.append({"role": "assistant", "content": reply})
        talk.turns_left -= 1

    async def _chat(self, tenant: str, messages: list[Message], session_id: str = "") -> str:
        """A refusal is no fault: the admin may have limited, suspended or deleted the tenant."""
        body = {"model": self._model, "messages": messages, "max_tokens": _REPLY_TOKENS}
        path = "/v1/chat/completions"
        headers = {"x-session-id": session_id} if session_id else {}
        reply = await _send(self._http, self._keys[tenant], "POST", path, body, headers)
        return reply.json()["choices"][0]["message"]["content"] or "" if reply.is_success else ""

    def _question(self) -> Message:
        return _user(self._prose(1))

    def _prose(self, tokens: int) -> str:
        pick = self._random.choice
        return " ".join(
            f"{pick(_VERBS).title()} {pick(_NOUNS)} {self._random.randrange(10_000)}, then "
            f"{pick(_VERBS)} the {pick(_NOUNS)}."
            for _ in range(max(round(tokens / self._sentence_tokens), 1))
        )


def _system(text: str) -> Message:
    return {"role": "system", "content": text}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


async def _call(http: httpx.AsyncClient, key: str, path: str, body: object = None) -> Any:
    reply = await _send(http, key, "GET" if body is None else "POST", path, body)
    if not reply.is_success:
        raise DemoError(f"The demo cannot be set up: {reply.json()['error']['message']}")
    return reply.json()


async def _send(
    http: httpx.AsyncClient,
    key: str,
    method: str,
    path: str,
    body: object = None,
    headers: dict[str, str] | None = None,
) -> httpx.Response:
    headers = {"authorization": f"Bearer {key}", **(headers or {})}
    try:
        return await http.request(method, path, json=body, headers=headers)
    except httpx.TransportError as error:
        raise DemoError("The server has stopped.") from error
