"""Quotas in the headers that OpenAI's and Anthropic's clients read."""

import math
import time

from kvgrove_tenants.quotas.status import Rates


def rate_headers(rates: Rates, *, for_anthropic: bool = False) -> dict[str, str]:
    headers = {}
    for unit, allowance in (("requests", rates.requests), ("tokens", rates.tokens)):
        if allowance is None:
            continue
        if for_anthropic:
            resets_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(allowance.resets_at))
            headers[f"anthropic-ratelimit-{unit}-limit"] = str(allowance.limit)
            headers[f"anthropic-ratelimit-{unit}-remaining"] = str(allowance.remaining)
            headers[f"anthropic-ratelimit-{unit}-reset"] = resets_at
        else:
            headers[f"x-ratelimit-limit-{unit}"] = str(allowance.limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(allowance.remaining)
            headers[f"x-ratelimit-reset-{unit}"] = _duration(allowance.reset_seconds or 0)
    return headers


def retry_headers(seconds: float | None) -> dict[str, str]:
    """The headers that say when to retry. `None` tells the client not to."""
    if seconds is None:
        return {"x-should-retry": "false"}
    # The event loop's clock and a client's sleep may each be a millisecond out.
    milliseconds = math.ceil(seconds * 1000) + 2
    return {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(milliseconds)}


def _duration(seconds: float) -> str:
    """As Go prints one: 20ms, 1.5s, 6m0s."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"
