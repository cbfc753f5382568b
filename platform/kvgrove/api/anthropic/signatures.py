"""The signatures of thinking blocks. They prove nothing: a client may write any history it likes.

Some clients send back only the blocks that have one. Thinking that a client asked not to see
travels in the signature, so that the next prompt still matches the cached reply.
"""

import base64

PLAIN = "kvgrove"
_CARRYING = f"{PLAIN}:"


def carrying(reasoning: str) -> str:
    return _CARRYING + base64.b64encode(reasoning.encode()).decode()


def carried(signature: str) -> str:
    """Nothing, for a signature that is plain, damaged or another server's."""
    if not signature.startswith(_CARRYING):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRYING), validate=True).decode()
    except ValueError:
        return ""
