"""Who asks for quota, and what a prompt counts as."""

import hmac
import math

from kvgrove_tenants.directory.callers import Caller


def end_user_hash(caller: Caller, identifier: str) -> str:
    """The only name under which an end user is kept. Empty when the request named none."""
    if not identifier:
        return ""
    return hmac.digest(caller.end_user_hash_key, identifier.encode(), "sha256")[:16].hex()


def discounted(prompt_tokens: int, cached_tokens: int, discount: float) -> int:
    """What a prompt counts as, rounded up."""
    # Without the inner rounding, 100 tokens at a discount of 0.29 would save only 28.
    return prompt_tokens - math.floor(round(cached_tokens * discount, 6))
