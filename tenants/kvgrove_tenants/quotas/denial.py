"""Why a quota refused a request."""

from enum import Enum, auto


class DenialReason(Enum):
    REQUEST_RATE = auto()
    TOKEN_RATE = auto()
    CONCURRENCY = auto()
    BUDGET_RESERVED = auto()  # by running requests, which may give some back
    NOT_LEASED = auto()  # the limit has room, but this gateway's lease has none
    NO_DATABASE = auto()  # the same, and the lease cannot be renewed
    # Waiting helps with none of these.
    NOTHING_ALLOWED = auto()
    BUDGET_SPENT = auto()
    PROMPT_TOO_LARGE = auto()


_ABOUT_TOKENS = (
    DenialReason.TOKEN_RATE,
    DenialReason.BUDGET_RESERVED,
    DenialReason.BUDGET_SPENT,
    DenialReason.NO_DATABASE,
    DenialReason.PROMPT_TOO_LARGE,
)


class Denial(Exception):
    """A request that a quota refuses.

    The message is for the client. `retry_seconds` is None when a retry is pointless.
    """

    def __init__(
        self,
        reason: DenialReason,
        message: str,
        retry_seconds: float | None,
        most_tokens: int = 0,
        *,
        is_certain: bool = True,
    ) -> None:
        """`most_tokens` is the largest prompt that could run, for PROMPT_TOO_LARGE.

        Unless it `is_certain`, renewing the lease may remove the cause.
        """
        super().__init__(message)
        self.reason = reason
        self.retry_seconds = retry_seconds
        self.most_tokens = most_tokens
        self.is_certain = is_certain

    @property
    def about_tokens(self) -> bool:
        """Whether a cheaper prompt might have passed."""
        return self.reason in _ABOUT_TOKENS
