"""Looks in files, and in their names, for a prompt's text, token ids and KV."""

from array import array

import msgspec

from tests.engine.driving import Driver


def secrets_of(model, token_ids, text):
    """By kind, strings of bytes of which any would give the prompt away."""
    driver = Driver(model)
    driver.one(token_ids, max_tokens=1)
    pool = driver.engine.runner.pool
    pages = pool.memory.gather(range(len(token_ids) // 16)).numpy().tobytes()
    some = token_ids[20:28]
    return {
        "text": [text.encode(), text.encode("utf-16-le"), text.encode().hex().encode()],
        "token ids": [
            *(array(code, some).tobytes() for code in "HIQ"),
            *(comma.join(map(str, some)).encode() for comma in (",", ", ", " ")),
            msgspec.msgpack.encode(some)[1:],
        ],
        "KV": [pages[start : start + 32] for start in range(0, len(pages), pool.page_bytes // 4)],
    }


def leaks(folder, secrets):
    found = set()
    for path in folder.rglob("*"):
        data = bytes(path) + (path.read_bytes() if path.is_file() else b"")
        found |= {kind for kind, some in secrets.items() if any(each in data for each in some)}
    return found
