"""Money in whole numbers, so that no sum drifts.

A price is for a million tokens and is kept in billionths. An amount is tokens times such a price.
Both leave as decimal text, which a JSON reader cannot round.
"""

_PRICE_PLACES = 9
_AMOUNT_PLACES = _PRICE_PLACES + 6


def nanos(price: float) -> int:
    return round(price * 1e9)


def price_text(price_nanos: int) -> str:
    return _decimal(price_nanos, _PRICE_PLACES)


def amount_text(amount: int) -> str:
    return _decimal(amount, _AMOUNT_PLACES)


def _decimal(units: int, places: int) -> str:
    whole, fraction = divmod(abs(units), 10**places)
    return f"{'-' if units < 0 else ''}{whole}.{fraction:0{places}}".rstrip("0").rstrip(".")
