"""The request fields that all four dialects take: sampling, limits, the cache and scheduling."""

from typing import Any

from msgspec import Struct

from kvgrove.api.http.body import not_supported
from kvgrove.gateway.request import InferenceRequest, Prompt, SamplingFields, SamplingOptions


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(SamplingFields, kw_only=True):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = 1
    best_of: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    # llama.cpp takes pairs too.
    logit_bias: dict[int, float] | list[tuple[int, float]] = {}  # noqa: RUF012
    stop: str | tuple[str, ...] = ()
    stop_sequences: tuple[str, ...] = ()
    cache_salt: str = ""
    cache_store: bool = True
    user: str = ""
    safety_identifier: str = ""
    deadline_seconds: float | None = None
    priority: int = 0
    system_fingerprint: str | None = None
    # llama.cpp's names
    n_predict: int = -1  # -1 sets no limit
    repeat_penalty: float | None = None
    repeat_last_n: int = -1  # how far back the penalties look; -1 is all the way

    def output_limit(self) -> tuple[str, int | None]:
        """The field that limits the output, and its value. Of several, the newest name wins."""
        for name in ("max_output_tokens", "max_completion_tokens", "max_tokens"):
            if (tokens := getattr(self, name)) is not None:
                return name, tokens
        return "n_predict", None if self.n_predict == -1 else self.n_predict

    def end_user(self) -> tuple[str, str]:
        """The field that names the end user, and its value."""
        if self.safety_identifier:
            return "safety_identifier", self.safety_identifier
        return "user", self.user

    def reasoning_budget(self) -> int | None:
        """The most tokens of reasoning. Only a reply to a conversation has any."""
        return None

    def require_one_choice(self) -> None:
        if self.n != 1:
            raise not_supported("n", "`n` other than 1 on this route")

    def request(
        self,
        prompts: list[Prompt],
        spellings: dict[str, str],
        *,
        default_max_tokens: int | None = None,
        top_logprobs: int | None = None,
        **fields: Any,
    ) -> InferenceRequest:
        """The neutral request. `fields` are those of its fields that only the dialect knows."""
        end_user_field, end_user = self.end_user()
        spellings = spellings | {"max_tokens": self.output_limit()[0], "end_user": end_user_field}
        if self.stop_sequences:
            spellings["stop"] = "stop_sequences"
        if self.repetition_penalty is None:
            spellings["repetition_penalty"] = "repeat_penalty"
        return InferenceRequest(
            model=self.model,
            prompts=prompts,
            options=self._options(default_max_tokens, top_logprobs),
            n=self.n,
            cache_salt=self.cache_salt,
            cache_store=self.cache_store,
            end_user=end_user,
            deadline_seconds=self.deadline_seconds,
            priority=self.priority,
            system_fingerprint=self.system_fingerprint,
            spellings=spellings,
            **fields,
        )

    def _options(self, default_max_tokens: int | None, top_logprobs: int | None) -> SamplingOptions:
        if self.best_of > max(self.n, 1):
            raise not_supported("best_of", "`best_of` above `n`")
        repetition = self.repetition_penalty
        if repetition is None:
            repetition = self.repeat_penalty
        penalises = self.presence_penalty or self.frequency_penalty or repetition not in (None, 1)
        if penalises and self.repeat_last_n != -1:
            raise not_supported("repeat_last_n", "`repeat_last_n` other than -1 beside a penalty")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        fields = {name: getattr(self, name) for name in SamplingFields.__struct_fields__}
        fields["repetition_penalty"] = repetition
        return SamplingOptions(
            **fields,
            max_tokens=self.output_limit()[1],
            default_max_tokens=default_max_tokens,
            logit_bias=dict(self.logit_bias),
            top_logprobs=top_logprobs,
            stop=stop + self.stop_sequences,
            thinking_token_budget=self.reasoning_budget(),
        )
