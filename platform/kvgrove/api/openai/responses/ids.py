"""A response's id repeats its request's, and an output item's repeats its response's."""

import re

ITEM_PREFIXES = {
    "message": "msg",
    "function_call": "fc",
    "function_call_output": "fco",
    "reasoning": "rs",
}


def response_id(request_id: str) -> str:
    return "resp_" + request_id.removeprefix("req_")


def is_response_id(text: str) -> bool:
    return re.fullmatch(r"resp_[0-9a-f]{32}", text) is not None


def output_item_id(kind: str, response_id: str, index: int) -> str:
    return f"{ITEM_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{index:04x}"


def response_id_in(item_id: str) -> str:
    """Empty if no output item can have this id."""
    parts = re.fullmatch(r"[a-z]{2,3}_([0-9a-f]{32})[0-9a-f]{4,8}", item_id)
    return f"resp_{parts[1]}" if parts else ""
