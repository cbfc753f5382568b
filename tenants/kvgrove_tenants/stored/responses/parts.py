"""The parts of a stored response, each compressed and sealed by itself. Slow: use a thread."""

import zlib
from dataclasses import dataclass
from typing import Literal

from kvgrove_tenants.crypto.sealing import seal, unseal
from kvgrove_tenants.directory.callers import Caller
from kvgrove_tenants.errors import StoreError

# `input` is the whole history, so no response depends on another that may be removed before it.
PartName = Literal["reply", "output", "input"]


@dataclass(frozen=True, slots=True)
class SealedPart:
    response_id: str
    name: PartName
    opened_bytes: int
    data: bytes

    def open(self, caller: Caller) -> bytes:
        packed = unseal(caller.storage_key, _place(self.response_id, self.name), self.data)
        if packed is None:
            raise StoreError(f"The {self.name} of the stored {self.response_id} is damaged.")
        return zlib.decompress(packed)


def seal_part(caller: Caller, response_id: str, name: PartName, text: bytes) -> SealedPart:
    data = seal(caller.storage_key, _place(response_id, name), zlib.compress(text, level=1))
    return SealedPart(response_id, name, len(text), data)


def _place(response_id: str, name: PartName) -> str:
    return f"responses/{response_id}/{name}"
