"""Times streamed chats and completions.

It reads blocking sockets through the standard library, which costs a fraction of an async client's
CPU time for each chunk. That matters when the client shares its cores with the server.
"""

import http.client
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from kvgrove.bench.errors import BenchError
from kvgrove.bench.workloads import TENANTS, Request

_CONNECT_SECONDS = 10
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls")
_Shape = TypeVar("_Shape")


@dataclass(frozen=True)
class Reply:
    """One streamed reply's counts and times. Times are seconds since the request was sent."""

    prompt_tokens: int
    cached_tokens: int | None  # None if the server does not say
    output_tokens: int
    token_seconds: list[float]  # one for each chunk that carried tokens
    finish_seconds: float
    request_id: str = ""


class _Choice(msgspec.Struct):
    delta: dict[str, Any] = {}
    text: str | None = None  # a completion's
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _NewTenant(msgspec.Struct):
    api_key: str


class _CacheUse(msgspec.Struct):
    blended_tokens: int


class _Record(msgspec.Struct):
    cache: _CacheUse


class _Refused(BenchError):
    """The server answered, with an error status."""


class Target:
    """One server. After `prepare`, `chat` may be called from several threads."""

    def __init__(self, name: str, url: str, timeout_seconds: float) -> None:
        self.name = name
        self.url = url.strip().rstrip("/").removesuffix("/v1")
        self.model = ""
        self._keys: Sequence[str] = ()
        self._timeout_seconds = timeout_seconds
        try:
            parts = urlsplit(self.url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise BenchError(f"{url!r} is not a URL: {error}") from error
        if parts.scheme not in ("http", "https") or not self._host:
            raise BenchError(f"{url!r} is not a URL such as http://127.0.0.1:8000.")
        self._secure = parts.scheme == "https"
        self._root = quote(parts.path, safe="/%")

    def prepare(self, api_keys: Sequence[str], admin_key: str | None, model: str | None) -> None:
        """Settle on the tenants' keys and the model's name."""
        self._keys = api_keys
        if admin_key and self._is_kvgrove():
            self._keys = self.create_tenants(admin_key, TENANTS, {})
        if model is None:
            listed = self.call("/v1/models", self._key(0), None, _Models).data
            if not listed:
                raise self._failure("lists no models. Name one with --model.")
            model = listed[0].id
        self.model = model

    def create_tenants(self, admin_key: str, count: int, fields: Mapping[str, object]) -> list[str]:
        """Create tenants and return their keys.

        Raises `BenchError` if the target is not kvgrove.
        """
        self.require_kvgrove()
        stem = f"bench-{secrets.token_hex(4)}"
        bodies = [{"name": f"{stem}-{tenant}", **fields} for tenant in range(count)]
        return [self.create_tenant(admin_key, body) for body in bodies]

    def create_tenant(self, admin_key: str, body: Mapping[str, object]) -> str:
        return self.call("/admin/tenants", admin_key, body, _NewTenant).api_key

    def require_kvgrove(self) -> None:
        if not self._is_kvgrove():
            raise self._failure("does not answer /live, so it is not kvgrove.")

    def blended_tokens(self, tenant: int, reply: Reply) -> int:
        path = f"/v1/requests/{quote(reply.request_id, safe='')}"
        return self.call(path, self._key(tenant), None, _Record).cache.blended_tokens

    def chat(self, request: Request, on_decoding: Callable[[], object] = lambda: None) -> Reply:
        """Send one request and time its reply.

        `on_decoding` is called at the second chunk, since the first may only name the role.
        """
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": request.ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.prompt:
            path = "/v1/completions"
            body["prompt"] = list(request.prompt)
        else:
            path = "/v1/chat/completions"
            body["messages"] = request.messages
        if request.cache_salt:
            body["cache_salt"] = request.cache_salt
        if request.tools:
            body["tools"] = request.tools
        events: list[tuple[float, bytes]] = []
        start = time.perf_counter()
        with self.open(path, self._key(request.tenant), body) as response:
            for line in response:
                if line.startswith(b"data:"):
                    events.append((time.perf_counter() - start, line[5:].strip()))
                    if len(events) == 2:
                        on_decoding()
        reply = self._account(events, request)
        return replace(reply, request_id=response.getheader("x-request-id", ""))

    def _account(self, events: list[tuple[float, bytes]], request: Request) -> Reply:
        token_seconds: list[float] = []
        usage = None
        finish_seconds = None
        opened = bool(request.prompt)  # a completion has no chunk for the role
        for seconds, data in events:
            if data in (b"[DONE]", b""):
                continue
            chunk = self._decode(data, _Chunk)
            if chunk.error:
                raise self._failure(f"failed in mid-stream: {_excerpt(data)}")
            usage = chunk.usage or usage
            for choice in chunk.choices or ():
                # A token may have no text, so an empty chunk counts unless it opens or finishes.
                framing = not opened or choice.finish_reason
                if not framing or choice.text or any(map(choice.delta.get, _TEXT_FIELDS)):
                    token_seconds.append(seconds)
                if choice.finish_reason:
                    finish_seconds = seconds
                opened = True
        if finish_seconds is None:
            raise self._failure("ended a stream without a finish_reason.")
        if usage is None:
            raise self._failure("sent no usage; it must support stream_options.include_usage.")
        asked_tokens = request.output_tokens
        if request.ignore_eos and usage.completion_tokens != asked_tokens:
            raise self._failure(
                f"returned {usage.completion_tokens} output tokens of {asked_tokens} after a "
                f"prompt of {usage.prompt_tokens}. It must honour ignore_eos and max_tokens, and "
                "have room for prompt and output in its context."
            )
        details = usage.prompt_tokens_details
        return Reply(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=details.cached_tokens if details else None,
            output_tokens=usage.completion_tokens,
            token_seconds=token_seconds or [finish_seconds],
            finish_seconds=finish_seconds,
        )

    def _key(self, tenant: int) -> str | None:
        return self._keys[tenant % len(self._keys)] if self._keys else None

    def _is_kvgrove(self) -> bool:
        """Whether the server is kvgrove.

        It asks without a key, so that no peer sees the admin's.
        """
        try:
            with self.open("/live", None, None):
                return True
        except _Refused:
            return False

    def call(self, path: str, key: str | None, body: object, shape: type[_Shape]) -> _Shape:
        with self.open(path, key, body) as response:
            return self._decode(response.read(), shape)

    def _decode(self, data: bytes, shape: type[_Shape]) -> _Shape:
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self._failure(f"sent an unexpected reply ({error}): {_excerpt(data)}") from error

    @contextmanager
    def open(
        self, path: str, key: str | None, body: object, method: str = ""
    ) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        payload = None if body is None else msgspec.json.encode(body)
        method = method or ("GET" if body is None else "POST")
        connection = None
        try:
            connection = kind(self._host, self._port or kind.default_port, timeout=_CONNECT_SECONDS)
            connection.connect()
            connection.sock.settimeout(self._timeout_seconds)
            connection.request(method, self._root + path, payload, headers)
            with connection.getresponse() as response:
                if response.status >= 300:
                    raise self._refusal(path, response)
                yield response
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise self._failure(f"did not answer {path}: {error}") from error
        finally:
            if connection is not None:
                connection.close()

    def _refusal(self, path: str, response: http.client.HTTPResponse) -> _Refused:
        problem = f"answered {path} with HTTP {response.status}: {_excerpt(response.read(1000))}"
        if response.status in (401, 403):
            admin = path.startswith("/admin")
            problem += (
                "\nCheck --admin-key." if admin else "\nPass a valid --api-key or --admin-key."
            )
        return _Refused(str(self._failure(problem)))

    def _failure(self, problem: str) -> BenchError:
        return BenchError(f"{self.name} at {self.url} {problem}")


def _excerpt(data: bytes) -> str:
    text = data[:500].decode(errors="replace").strip()
    return "".join(letter if letter.isprintable() else " " for letter in text)
