"""The gateway's log, as text or as JSON lines. A record's `fields` attribute adds named values."""

import io
import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

LogFormat = Literal["text", "json"]


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record), record.levelname, f"{record.name}:", record.getMessage()]
        words += [f"{name}={json.dumps(value)}" for name, value in _fields(record).items()]
        return "\n".join(filter(None, [" ".join(words), _traceback(record)]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        return json.dumps(line | {"traceback": text} if (text := _traceback(record)) else line)


class _Printed(io.TextIOBase):
    """Stands in for a stream, so that what is printed for the operator becomes records."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._open_line = ""

    def write(self, text: str) -> int:
        *lines, self._open_line = (self._open_line + text).split("\n")
        for line in filter(str.strip, lines):
            logging.getLogger("kvgrove").log(self._level, "%s", line)
        return len(text)


class _LossyOutput(io.FileIO):
    """Drops what cannot be written, so that a log on a full disk cuts no drain short."""

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


def _lossy(stream: TextIO) -> TextIO:
    output = io.BufferedWriter(_LossyOutput(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=True)


def configure_logs(log_format: LogFormat) -> None:
    sys.stdout, sys.stderr = _lossy(sys.stdout), _lossy(sys.stderr)
    handler = logging.StreamHandler(sys.stdout if log_format == "json" else sys.stderr)
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("kvgrove").setLevel(logging.INFO)
    if log_format == "json":
        logging.raiseExceptions = False  # a failed write would be reported by another
        sys.stdout, sys.stderr = _Printed(logging.INFO), _Printed(logging.WARNING)


def request_fields(request_id: str) -> dict[str, object]:
    """The `extra` of a record about one request."""
    return {"fields": {"request_id": request_id}}


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return getattr(record, "fields", {})


def _traceback(record: logging.LogRecord) -> str:
    """An error in a request may quote its prompt, so only its type and frames are shown."""
    if not record.exc_info or (error := record.exc_info[1]) is None:
        return ""
    if "request_id" not in _fields(record):
        return "".join(traceback.format_exception(error)).rstrip()
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return "\n".join(
        "".join(traceback.format_tb(each.__traceback__)) + type(each).__qualname__
        for each in reversed(chain)
    )
