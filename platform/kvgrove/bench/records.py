"""Tasks whose replies copy from their prompts."""

import json
import random

_ITEMS = ("desk lamp", "water bottle", "backpack", "keyboard", "tea kettle", "yoga mat", "notebook")
_CITIES = ("Denver", "Lisbon", "Osaka", "Nairobi", "Toronto", "Bergen", "Adelaide")
_EDITS = (
    'Change the status of this order to "cancelled", and reply with the whole JSON.',
    "Repeat this JSON record exactly.",
    'Change the city of this order to "Dublin", and reply with the whole JSON.',
    "Set every quantity in this order to 9, and reply with the whole JSON.",
)


def editing_task(number: int, rng: random.Random) -> str:
    """Tasks with consecutive numbers ask for each kind of edit in turn."""
    return f"{_EDITS[number % len(_EDITS)]}\n\n{_order(rng)}"


def _order(rng: random.Random) -> str:
    items = [
        {"item_id": str(rng.randrange(10**6, 10**7)), "name": name, "quantity": rng.randint(1, 5)}
        for name in rng.sample(_ITEMS, 2)
    ]
    order = {
        "order_id": f"W{rng.randrange(10**6, 10**7)}",
        "customer_id": f"{rng.getrandbits(32):08x}",
        "status": "pending",
        "address": {"city": rng.choice(_CITIES), "zip": str(rng.randrange(10**4, 10**5))},
        "items": items,
        "payment_id": f"credit_card_{rng.randrange(10**6, 10**7)}",
    }
    return json.dumps(order)
