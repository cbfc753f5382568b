"""The scheduler's view of one stream of tokens."""

from dataclasses import dataclass, field

from kvgrove_radix.cache import Handle
from kvgrove_radix.node import Namespace
from kvgrove_radix.tokens import Tokens


@dataclass(slots=True, eq=False)
class Sequence:
    """
    tokens: |--- computed: has KV ---|--- in flight ---|--- pending ---|
                              computed_tokens   scheduled_tokens

    A token that has just been sampled is pending: it has no KV until the next step.
    """

    id: int
    namespace: Namespace
    tokens: Tokens  # the prompt, then the output
    prompt_tokens: int = field(init=False)
    arrival: int = 0  # rank among the scheduler's sequences; lower is older
    handle: Handle | None = None  # while running
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    cached_tokens: int | None = None  # fixed at first admission
    reached_tokens: int = 0  # the most ever computed; preemption does not lower it
    forward_tokens: int = 0  # put through the model, recomputation included
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.scheduled_tokens

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def computed_prompt_tokens(self) -> int:
        """The prompt tokens this sequence had to compute, each counted once."""
        return max(min(self.reached_tokens, self.prompt_tokens) - (self.cached_tokens or 0), 0)
