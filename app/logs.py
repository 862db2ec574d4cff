"""The form of the log on stderr: lines of text, or a JSON object on each line."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return " ".join([super().formatMessage(record), *(f"{k}={v}" for k, v in fields.items())])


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
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    _handler.setFormatter(_Json() if form == "json" else text)
    logging.basicConfig(handlers=[_handler], force=True)
    logging.captureWarnings(form == "json")
    logging.getLogger(__package__).setLevel(logging.INFO)


def are_json() -> bool:
    return isinstance(_handler.formatter, _Json)
