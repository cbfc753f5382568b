"""The servers that the suite measures: kvgrove under several settings, and the peers."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvgrove.bench.client import Target
from kvgrove.bench.errors import BenchError
from kvgrove.system.tomlfile import read_toml

OURS = "kvgrove"
INT8 = "kvgrove, int8"
INT4 = "kvgrove, int4"
INT4_INT8_KV = "kvgrove, int4 with int8 KV"
SPECULATING = "kvgrove, speculation"
UNCACHED = "kvgrove, cache off"
UNCHUNKED = "kvgrove, chunks off"
FIRST_COME = "kvgrove, first come"
SMALL_POOL = "kvgrove, small pool"

_PLAIN = ("--no-enable-speculation",)
FLAGS: dict[str, tuple[str, ...]] = {
    OURS: _PLAIN,
    INT8: (*_PLAIN, "--quantization", "int8"),
    INT4: (*_PLAIN, "--quantization", "int4"),
    INT4_INT8_KV: (*_PLAIN, "--quantization", "int4", "--kv-cache-dtype", "int8"),
    SPECULATING: ("--enable-speculation",),
    UNCACHED: (*_PLAIN, "--no-enable-prefix-caching"),
    UNCHUNKED: (*_PLAIN, "--no-enable-chunked-prefill"),
    FIRST_COME: (*_PLAIN, "--scheduling-policy", "fcfs"),
    SMALL_POOL: ("--kv-cache-tokens", "4096"),
}

PORT = "{port}"


class Peer(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    url: str = ""
    command: str = ""
    about: str = ""  # all that the result says of it: a command may hold paths or keys
    int8: bool = False
    int4: bool = False
    rows: tuple[str, ...] | None = None  # None is every row that has peers


def read_peers(file: Path | None, flags: Sequence[str], rows: Sequence[str]) -> dict[str, Peer]:
    """`flags` are NAME=URL or NAME=COMMAND, and `rows` are those that take peers."""
    entries = list(read_toml(str(file)).items()) if file else []
    for flag in flags:
        name, _, value = flag.partition("=")
        is_url = value.startswith(("http://", "https://"))
        entries.append((name, {"url" if is_url else "command": value}))
    peers: dict[str, Peer] = {}
    for name, fields in entries:
        try:
            if not name.strip() or name in peers or name in FLAGS:
                raise ValueError("its name is empty or taken")
            peers[name] = _checked(msgspec.convert(fields, Peer), rows)
        except ValueError as error:
            raise BenchError(f"The peer {name!r} is not valid: {error}.") from None
        if url := peers[name].url:
            Target(name, url, 0)  # refuses what is not a URL
    return peers


def _checked(peer: Peer, rows: Sequence[str]) -> Peer:
    if bool(peer.url) == bool(shlex.split(peer.command)):
        raise ValueError("it needs either a url or a command")
    if not peer.url and PORT not in peer.command:
        raise ValueError(
            f"its command must listen on 127.0.0.1, at the port that {PORT} stands for"
        )
    if peer.int8 and peer.int4:
        raise ValueError("its weights cannot be both int8 and int4")
    if unknown := set(peer.rows or ()) - set(rows):
        raise ValueError(f"its rows may be {', '.join(rows)}, not {min(unknown)!r}")
    return peer
