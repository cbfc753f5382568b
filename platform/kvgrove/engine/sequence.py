"""The scheduler's view of one stream of tokens."""

from dataclasses import dataclass, field

from kvgrove.protocol import Caching
from kvgrove_radix.claims import Claim, Handle
from kvgrove_radix.leases import PinRefusal
from kvgrove_radix.node import Namespace
from kvgrove_radix.removals import Loss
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
    max_output_tokens: int
    caching: Caching = field(default_factory=Caching)
    counts_hits: bool = True
    prompt_tokens: int = field(init=False)
    claim: Claim = field(init=False)  # once the scheduler has it
    arrival: int | None = None  # rank among the scheduler's sequences; lower is older
    handle: Handle | None = None  # while running
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    cached_tokens: int | None = None  # fixed at first admission
    reached_tokens: int = 0  # the most ever computed; preemption does not lower it
    forward_tokens: int = 0  # put through the model or moved in, recomputation included
    blended_tokens: int = 0  # copied from behind another prefix, each counted once
    published_tokens: int = 0  # of `cached_tokens`, in the operator's pages
    loss: Loss | None = None  # fixed at first admission
    pin_refusal: PinRefusal | None = None
    ended: bool = False

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    def skip(self, moved_tokens: int) -> None:
        """Schedule tokens whose KV is moved in. Those that a preemption lost are not new."""
        start, self.scheduled_tokens = self.scheduled_tokens, self.scheduled_tokens + moved_tokens
        known_tokens = max(start, self.reached_tokens, self.cached_tokens or 0)
        self.blended_tokens += max(self.scheduled_tokens - known_tokens, 0)

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.scheduled_tokens

    @property
    def stores(self) -> bool:
        return self.arrival is not None and self.claim.stores

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def computed_prompt_tokens(self) -> int:
        """The prompt tokens this sequence had to compute, each counted once."""
        return max(min(self.reached_tokens, self.prompt_tokens) - (self.cached_tokens or 0), 0)
