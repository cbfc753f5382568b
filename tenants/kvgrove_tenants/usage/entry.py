"""One request's usage. It holds no text of the request."""

from typing import Literal

from msgspec import Struct

Outcome = Literal["completed", "cancelled", "deadline", "failed"]


class UsageEntry(Struct, frozen=True, kw_only=True):
    """The usage of one admitted request, made once all of its sequences are accounted for.

    What went through the model is `computed_tokens + output_tokens + overhead_tokens`, less one
    for each of `sampled_choices`: a choice's last token is never fed back.
    """

    request_id: str
    ended_at: float  # Unix seconds; decides the day and the month
    tenant_id: str
    tenant_name: str
    key_id: str
    end_user: str  # a keyed hash, or empty
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int
    output_tokens: int
    overhead_tokens: int  # recomputed after a preemption or for a further choice; never billed
    sampled_choices: int
    quota_tokens: int  # what it counted against quotas, after the discount
    input_price: float
    cached_input_price: float
    output_price: float
    is_request: bool = True  # false for overhead that nobody asked for
