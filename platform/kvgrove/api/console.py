"""The console's files. They need no key: all that the pages show comes from the REST API."""

from functools import cache
from pathlib import Path

from litestar import HttpMethod, Response, route
from litestar.exceptions import NotFoundException

from kvgrove.api.http.context import HttpRequest

_FOLDER = Path(__file__).parent.with_name("console")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Nothing inline, nothing from elsewhere, and no way to turn a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@route(["/console", "/console/{file:path}"], http_method=HttpMethod.GET, include_in_schema=False)
async def retrieve_console(request: HttpRequest) -> Response[bytes]:
    name = request.path_params.get("file", "").lstrip("/") or "index.html"
    if name not in _files():
        raise NotFoundException
    return Response(_files()[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)


@cache
def _files() -> dict[str, bytes]:
    """A request only picks from these, so its path never reaches the file system."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
