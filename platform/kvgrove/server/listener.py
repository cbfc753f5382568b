"""The server's listening socket."""

import contextlib
import errno
import resource
import socket

from kvgrove.errors import StartError

BACKLOG = 2048
_OPEN_FILES = 65536
_OWN_FILES = 4096  # for the database, the workers and the logs
_ADVICE = {
    errno.EADDRINUSE: "the port is already in use. Stop what uses it, or choose another --port",
    errno.EADDRNOTAVAIL: "this machine has no such address. Check --host",
    errno.EACCES: "this user may not use that port. Choose a --port above 1023",
}


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server accepts wait in the backlog."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartError(
            f"Cannot listen on {host!r}: --host must be an address or a name of this machine, "
            "without a scheme or a port."
        ) from None
    # Where a name such as localhost has both kinds of address, more clients reach the IPv4 one.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    both_kinds = address[0] == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=both_kinds
        )
    except OSError as error:
        cause = _ADVICE.get(error.errno or 0, error.strerror)
        raise StartError(f"Cannot listen on {host}, port {port}: {cause}.") from None


def local_url(listener: socket.socket, *, secure: bool = False) -> str:
    """A URL that reaches `listener` from this machine."""
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    host = f"[{address}]" if ":" in address else address
    return f"{'https' if secure else 'http'}://{host}:{port}"


def connection_capacity(wanted: int) -> int:
    """`wanted`, or fewer if the process may not open that many files beside its own."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, files - min(_OWN_FILES, files // 4))


def allow_many_connections() -> None:
    """Raise the limit on open files. Each stream is one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
