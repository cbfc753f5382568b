"""Turns a PostgreSQL URL into libpq's connection parameters.

libpq's own parser is not used, because its errors quote the password.
"""

import os
import re
import ssl
from urllib.parse import parse_qsl, unquote, urlsplit

from psycopg import pq

from kvgrove_tenants.errors import StoreError

Parameters = dict[str, str]

_CONNECT_SECONDS = "5"
_CONNECT_SECONDS_WITH_FAILOVER = "2"  # for each host; libpq allows no less
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]*))?")


def parse_url(url: str) -> tuple[Parameters, str]:
    """The parameters, with kvgrove's defaults, and a form of the URL that holds no secret."""
    try:
        parts = urlsplit(url)
        # Otherwise a piece of the password would pass for the host, and be shown as one.
        if "#" in url or url.count("@") != min(parts.netloc.count("@"), 1):
            raise ValueError
        login, _, addresses = parts.netloc.rpartition("@")
        user, _, password = login.partition(":")
        given = {
            "user": unquote(user),
            "password": unquote(password),
            "dbname": unquote(parts.path.removeprefix("/")),
            **_hosts_and_ports(addresses),
        }
        query = dict(parse_qsl(parts.query, strict_parsing=True))
        if re.search(r"[^:]:[0-9]+(,|$)", query.get("host", "")):
            query |= _hosts_and_ports(query["host"])
    except ValueError:
        raise StoreError(
            "The database URL cannot be parsed: it must look like "
            "postgresql://user:password@host:5432/name. In a password, write @ as %40, / as "
            "%2F, ? as %3F, # as %23, & as %26 and % as %25."
        ) from None
    if "database" in query:
        query["dbname"] = query.pop("database")
    if query.get("ssl") == "true":
        del query["ssl"]
        query["sslmode"] = "require"
    parameters = {name: value for name, value in (given | query).items() if value}
    _move_server_settings(parameters)
    _add_defaults(parameters)
    _find_system_certificates(parameters)
    return parameters, f"postgresql://{addresses}{parts.path}"


def with_host_first(parameters: Parameters, host: str, port: int) -> Parameters:
    """The same parameters, with the list of hosts rotated so that it begins at this one."""
    lists = {name: parameters.get(name, "").split(",") for name in ("host", "hostaddr", "port")}
    hosts = lists["host"] if "host" in parameters else lists["hostaddr"]
    ports = lists["port"] * len(hosts) if len(lists["port"]) == 1 else lists["port"]
    for index, (each_host, each_port) in enumerate(zip(hosts, ports, strict=False)):
        if each_host == host and (each_port or "5432") == str(port):
            return parameters | {
                name: ",".join(values[index:] + values[:index])
                for name, values in lists.items()
                if len(values) > 1
            }
    return parameters


def _hosts_and_ports(addresses: str) -> Parameters:
    hosts = []
    ports = []
    for address in addresses.split(","):
        if (found := _ADDRESS.fullmatch(address)) is None:
            raise ValueError
        hosts.append(unquote(found["ipv6"] or found["name"]))
        ports.append(found["port"] or "")
    return {"host": ",".join(hosts), "port": ",".join(ports) if any(ports) else ""}


def _move_server_settings(parameters: Parameters) -> None:
    """Turn names that libpq does not know, such as `search_path`, into session settings."""
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    for name in [name for name in parameters if name not in known]:
        setting = re.sub(r"([\\\s])", r"\\\1", f"{name}={parameters.pop(name)}")
        parameters["options"] = f"{parameters.get('options', '')} -c {setting}".lstrip()


def _add_defaults(parameters: Parameters) -> None:
    """Add kvgrove's defaults for what neither the URL nor libpq's variables set."""
    hosts = parameters.get("host") or parameters.get("hostaddr") or os.environ.get("PGHOST", "")
    fails_over = "," in hosts
    if "PGCONNECT_TIMEOUT" not in os.environ:
        seconds = _CONNECT_SECONDS_WITH_FAILOVER if fails_over else _CONNECT_SECONDS
        parameters.setdefault("connect_timeout", seconds)
    if fails_over and "PGTARGETSESSIONATTRS" not in os.environ:
        parameters.setdefault("target_session_attrs", "read-write")
    parameters.setdefault("fallback_application_name", "kvgrove")
    parameters["client_encoding"] = "UTF8"


def _find_system_certificates(parameters: Parameters) -> None:
    """Point libpq at this system's CA certificates.

    The OpenSSL in the driver's wheel looks for them where it was built, not on this system.
    """
    if parameters.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) != "system":
        return
    bundle = ssl.get_default_verify_paths().cafile
    # libpq refuses a weaker mode with `system`, and must still see that it was asked for.
    mode = parameters.get("sslmode", os.environ.get("PGSSLMODE", "verify-full"))
    if bundle and mode == "verify-full":
        parameters.update(sslrootcert=bundle, sslmode=mode)
