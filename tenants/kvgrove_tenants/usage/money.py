"""Money in whole numbers, so that no sum drifts.

A price is for a million tokens and is kept in billionths. An amount is tokens times such a price.
Both leave as decimal text, which a JSON reader cannot round.
"""

from collections.abc import Mapping

_PRICE_PLACES = 9
_AMOUNT_PLACES = _PRICE_PLACES + 6


def nanos(price: float) -> int:
    return round(price * 1e9)


def cost(row: Mapping[str, int]) -> int:
    """A request's price.

    Only what ran is billed: a cancelled prompt may be neither cached nor computed in full.
    """
    return (
        row["computed_tokens"] * row["input_price_nanos"]
        + row["cached_tokens"] * row["cached_input_price_nanos"]
        + row["output_tokens"] * row["output_price_nanos"]
    )


def cache_savings(row: Mapping[str, int]) -> int:
    return row["cached_tokens"] * (row["input_price_nanos"] - row["cached_input_price_nanos"])


def price_text(price_nanos: int) -> str:
    return _decimal(price_nanos, _PRICE_PLACES)


def amount_text(amount: int) -> str:
    return _decimal(amount, _AMOUNT_PLACES)


def _decimal(units: int, places: int) -> str:
    whole, fraction = divmod(abs(units), 10**places)
    return f"{'-' if units < 0 else ''}{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
