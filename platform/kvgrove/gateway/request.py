"""The one request that every dialect is translated into."""

from msgspec import Struct, field

from kvgrove.prompts.conversation import Conversation, Rendered


class WarmupPrefix(Struct, frozen=True):
    """The tokens that all continuations of a conversation begin with, already rendered."""

    conversation: Conversation  # lets a later miss be traced to the message that differs
    rendered: Rendered


Prompt = Conversation | str | list[int] | WarmupPrefix


class SamplingFields(Struct, kw_only=True):
    """The sampling parameters that every dialect spells as `SamplingOptions` does."""

    seed: int | None = None
    # For these five, None takes the model's default.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False


class SamplingOptions(SamplingFields, kw_only=True):
    """Sampling parameters as the client gave them. `check_request` checks their ranges."""

    max_tokens: int | None = None
    default_max_tokens: int | None = None  # the dialect's; None runs to the end of the context
    logit_bias: dict[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None reports no logprobs; 0 only the chosen token's
    stop: tuple[str, ...] = ()
    thinking_token_budget: int | None = None  # the most tokens of reasoning; at least 0


class InferenceRequest(Struct, frozen=True, kw_only=True):
    """A request in no dialect. Choice `c` of prompt `p` has the index `p * n + c`."""

    model: str
    prompts: list[Prompt]
    options: SamplingOptions = field(default_factory=SamplingOptions)
    n: int = 1
    echo: bool = False  # each choice's text begins with its prompt
    whole_reply: bool = False  # the gateway keeps all of the reply until its end
    prompt_only: bool = False  # compute and cache the prompt, and generate nothing
    cache_salt: str = ""
    cache_store: bool = True
    session_id: str = ""
    lease_seconds: float | None = None  # protects the whole prompt
    pin: str = ""  # pins the whole prompt under this name; only a warmup does
    end_user: str = ""  # the client's own name for one; only its hash is kept
    deadline_seconds: float | None = None
    priority: int = 0  # among its tenant's own requests; higher goes first
    system_fingerprint: str | None = None  # the only checkpoint that may answer
    # The dialect's own names for fields, where they differ, so that errors use the client's words.
    spellings: dict[str, str] = {}

    def spelt(self, name: str) -> str:
        return self.spellings.get(name, name)
