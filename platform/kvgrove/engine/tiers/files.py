"""The disk format. An entry is one file, which holds nothing in the clear but the preamble.

    preamble  "kvgrove", the version (1 byte), the number of pages (4 bytes)
    header    sealed with the preamble: `_RETENTION`, then each page's digest and hash
    body      sealed with the digests: the pages, each with every rank's part

A sealed part is a nonce, AES-256-GCM and its tag. Each file has a key of its own, from its name
and its folder's key. That comes from the tenant's key, the version and what the KV was made by.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

from kvgrove.engine.tiers.entries import DIGEST_BYTES, PUBLISHED_DIGEST_BYTES, Retention, TierEntry

VERSION = 1

_MAGIC = b"kvgrove"
_PREAMBLE = struct.Struct("<7sBI")
# The first page, `kept_until`, `closes`, the session's id and `published`, which is zeros if there
# is none. A fixed size lets it be rewritten.
_RETENTION = struct.Struct(f"<IdQH1016s{PUBLISHED_DIGEST_BYTES}s")
_PAGE = struct.Struct(f"<{DIGEST_BYTES}sQ")
PAGE_HEADER_BYTES = _PAGE.size
_NONCE_BYTES, _TAG_BYTES = 12, 16
_SEAL_BYTES = _NONCE_BYTES + _TAG_BYTES
FRAME_BYTES = _PREAMBLE.size + _RETENTION.size + 2 * _SEAL_BYTES


def new_name() -> str:
    return os.urandom(16).hex()


class TenantFolder:
    """One tenant's files under one key. Any thread may use it."""

    def __init__(self, parent: Path, tenant_id: str, tenant_key: bytes, origin: str) -> None:
        """`origin` names the last purge, and all but the tokens that decides a page's bytes."""
        self._tenant_id = tenant_id
        self._key = _derived(tenant_key, ascii((VERSION, tenant_id, origin)))
        self.path = parent / _derived(self._key, "folder")[:16].hex()

    def write(self, entry: TierEntry, data: Sequence[memoryview]) -> None:
        """Raises OSError. What a crash leaves half written fails its tag."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        body = _seal(self._file_key(entry.name), b"".join(entry.digests), data)
        with open(self.path / entry.name, "xb", opener=_privately) as file:
            file.write(self._head(entry))
            file.writelines(body)

    def write_retention(self, entry: TierEntry) -> None:
        with open(self.path / entry.name, "r+b") as file:
            file.write(self._head(entry))

    def read_entry(self, name: str, page_bytes: int) -> TierEntry | None:
        """What a file says of itself, or None if it is damaged. Its body is not read."""
        try:
            with open(self.path / name, "rb", buffering=0) as file:
                preamble = file.read(_PREAMBLE.size)
                magic, version, pages = _PREAMBLE.unpack(preamble)
                size = FRAME_BYTES + pages * (_PAGE.size + page_bytes)
                if (magic, version, size) != (_MAGIC, VERSION, os.fstat(file.fileno()).st_size):
                    return None
                sealed = file.read(_head_bytes(pages) - _PREAMBLE.size)
        except (OSError, struct.error):
            return None
        header = memoryview(bytearray(_RETENTION.size + pages * _PAGE.size))
        if not _unseal(self._file_key(name), preamble, sealed, [header]):
            return None
        fields = _RETENTION.unpack_from(header)
        first_page, kept_until, closes, id_bytes, session_id, published = fields
        published = published if any(published) else b""
        digests, hashes = map(list, zip(*_PAGE.iter_unpack(header[_RETENTION.size :]), strict=True))
        retention = Retention(kept_until, session_id[:id_bytes].decode())
        return TierEntry(
            self._tenant_id, first_page, digests, retention, hashes, closes, published, name=name
        )

    def read_data(self, entry: TierEntry, targets: Sequence[memoryview]) -> bool:
        """False unless the targets now have exactly what was written for these prefixes."""
        try:
            with open(self.path / entry.name, "rb") as file:
                file.seek(_head_bytes(len(entry.digests)))
                sealed = file.read(sum(map(len, targets)) + _SEAL_BYTES)
        except OSError:
            return False
        return _unseal(self._file_key(entry.name), b"".join(entry.digests), sealed, targets)

    def _head(self, entry: TierEntry) -> bytes:
        preamble = _PREAMBLE.pack(_MAGIC, VERSION, len(entry.digests))
        kept_until, session_id = entry.retention
        text = session_id.encode()
        retention = _RETENTION.pack(
            entry.first_page, kept_until, entry.closes, len(text), text, entry.published
        )
        header = memoryview(retention + b"".join(map(_PAGE.pack, entry.digests, entry.hashes)))
        return b"".join([preamble, *_seal(self._file_key(entry.name), preamble, [header])])

    def _file_key(self, name: str) -> bytes:
        return _derived(self._key, f"file {name}")


def _head_bytes(pages: int) -> int:
    return _PREAMBLE.size + _SEAL_BYTES + _RETENTION.size + pages * _PAGE.size


def _derived(key: bytes, label: str) -> bytes:
    return blake2b(label.encode(), key=key, digest_size=32).digest()


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _seal(key: bytes, bound_to: bytes, data: Sequence[memoryview]) -> Iterator[bytes]:
    # Imported late, so that the GPU check runs where the package is missing.
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    nonce = os.urandom(_NONCE_BYTES)
    cipher = Cipher(algorithms.AES(key), modes.GCM(nonce)).encryptor()
    cipher.authenticate_additional_data(bound_to)
    yield nonce
    yield from map(cipher.update, data)
    yield cipher.finalize()
    yield cipher.tag


def _unseal(key: bytes, bound_to: bytes, sealed: bytes, targets: Sequence[memoryview]) -> bool:
    """Decrypt into the targets, one after another. If it returns false, they hold anything."""
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if len(sealed) != sum(map(len, targets)) + _SEAL_BYTES:
        return False
    nonce, tag = sealed[:_NONCE_BYTES], sealed[-_TAG_BYTES:]
    cipher = Cipher(algorithms.AES(key), modes.GCM(nonce, tag)).decryptor()
    cipher.authenticate_additional_data(bound_to)
    rest = memoryview(sealed)[_NONCE_BYTES:]
    for target in targets:
        cipher.update_into(rest[: len(target)], target)
        rest = rest[len(target) :]
    try:
        cipher.finalize()
    except InvalidTag:
        return False
    return True
