"""The listener's TLS settings, checked before anything slow begins."""

import ssl
from typing import Any, NoReturn

from kvgrove.errors import StartError
from kvgrove.settings import Settings, flag_name

_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


def tls_options(settings: Settings) -> dict[str, Any]:
    """The TLS arguments for uvicorn, which has the same names. Empty for plain HTTP."""
    files = {name: str(path) for name in _FILES if (path := getattr(settings, name))}
    if settings.ssl_certfile is None:
        if files or settings.ssl_cert_reqs:
            name = next(iter(files), "ssl_cert_reqs")
            raise StartError(f"{flag_name(name)} needs --ssl-certfile.")
        return {}
    if settings.ssl_cert_reqs and settings.ssl_ca_certs is None:
        raise StartError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against.")
    for name, path in files.items():
        try:
            open(path, "rb").close()
        except OSError as error:
            raise StartError(f"Cannot read {path} ({flag_name(name)}): {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    problem = "--ssl-certfile and --ssl-keyfile must be a PEM certificate and its private key"
    try:
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, _refuse_password)
        if settings.ssl_ca_certs is not None:
            problem = "--ssl-ca-certs must hold PEM certificates"
            context.load_verify_locations(settings.ssl_ca_certs)
    except ssl.SSLError as error:
        raise StartError(f"{problem}. OpenSSL says: {error}") from None
    # uvicorn's own list of ciphers has none that suits TLS 1.2 today.
    ciphers = ":".join(each["name"] for each in context.get_ciphers())
    return {**files, "ssl_cert_reqs": settings.ssl_cert_reqs, "ssl_ciphers": ciphers}


def _refuse_password() -> NoReturn:
    raise StartError("The TLS key is encrypted. Give one without a password.")
