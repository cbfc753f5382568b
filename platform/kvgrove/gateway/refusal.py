"""Why a request was not served, in terms that every dialect can translate."""

from enum import StrEnum

from kvgrove_tenants.quotas.status import Rates


class Cause(StrEnum):
    """Clients see these values as error codes."""

    INVALID_JSON = "invalid_json"
    INVALID_VALUE = "invalid_value"
    UNSUPPORTED = "unsupported_parameter"
    TOO_LONG = "context_length_exceeded"
    BODY_TOO_LARGE = "body_too_large"
    HEADERS_TOO_LARGE = "headers_too_large"
    INVALID_KEY = "invalid_api_key"
    FORBIDDEN = "forbidden"
    SCOPE_LACKING = "insufficient_scope"
    SUSPENDED = "tenant_suspended"
    UNKNOWN_MODEL = "model_not_found"
    NOT_FOUND = "not_found"
    WRONG_METHOD = "method_not_allowed"
    NAME_TAKEN = "name_taken"
    CONFLICT = "conflict"
    RETRY_DIFFERS = "idempotency_key_reused"
    DISCONNECTED = "client_disconnected"
    STALLED = "client_stalled"
    CANCELLED = "request_cancelled"
    DEADLINE = "deadline_exceeded"
    WRONG_CHECKPOINT = "fingerprint_mismatch"
    RATE_LIMITED = "rate_limit_exceeded"
    BUDGET_SPENT = "insufficient_quota"
    QUEUE_FULL = "queue_full"
    LOADING = "model_loading"
    DRAINING = "shutting_down"
    ENGINE_FAILED = "engine_failed"
    STORE_FAILED = "database_unavailable"
    INTERNAL = "internal_error"


CANCELLING_CAUSES = (Cause.DISCONNECTED, Cause.STALLED, Cause.CANCELLED)


class Refusal(Exception):
    """An error for the client. `param` names the field at fault, if one is."""

    def __init__(
        self,
        cause: Cause,
        message: str,
        param: str | None = None,
        *,
        retry_seconds: float | None = None,
        rates: Rates | None = None,
    ) -> None:
        """A quota's refusal has `rates`, and `retry_seconds` unless a retry is pointless."""
        super().__init__(message)
        self.cause = cause
        self.message = message
        self.param = param
        self.retry_seconds = retry_seconds
        self.rates = rates
        self.counted = False  # in the metrics


class TooLong(Refusal):
    """A refusal of a prompt's length, with the numbers that Anthropic's clients read."""

    def __init__(
        self,
        message: str,
        param: str,
        prompt_tokens: int,
        most_tokens: int,
        *,
        rates: Rates | None = None,
    ) -> None:
        super().__init__(Cause.TOO_LONG, message, param, rates=rates)
        self.prompt_tokens = prompt_tokens
        self.most_tokens = most_tokens


def invalid(param: str, problem: str) -> Refusal:
    return Refusal(Cause.INVALID_VALUE, f"`{param}` {problem}.", param)


def shown(value: object) -> str:
    """A client's value as a message may repeat it: escaped, and short."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
