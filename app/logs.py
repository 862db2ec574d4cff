"""The form of the log on stderr: lines of text, or a JSON object on each line."""

import functools
import json
import logging
import time
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = [f" {name}={value}" for name, value in getattr(record, "fields", {}).items()]
        return f"{_clock(int(record.created))} {record.levelname} {record.message}{''.join(fields)}"


@functools.lru_cache(1)
def _clock(second: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(second))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


_handler = logging.StreamHandler()


def configure(form: str) -> None:
    """For a process that is Tailrace's own. A record may have a dict of `fields` as an extra."""
    _handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[_handler], force=True)
    logging.captureWarnings(form == "json")
    logging.getLogger(__package__).setLevel(logging.INFO)


def are_json() -> bool:
    return isinstance(_handler.formatter, _Json)
