"""Structured logging: one JSON object per line, with the id of the current request."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

REQUEST_ID_HEADER = "x-request-id"
request_id = ContextVar("request_id", default="")
"""The id of the current request, which is added to every log record."""

_PACKAGE_NAMES = ("skysift", "skysift_core", "inference_service", "selection_service", "trainer")


class _JsonLinesFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps({name: value for name, value in entry.items() if value != ""})


def start_logging(service: str, level: str) -> None:
    """Log JSON lines tagged with `service` to stderr. `level` applies to Skysift's loggers."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter(service))
    logging.basicConfig(handlers=[handler])
    for package_name in _PACKAGE_NAMES:
        logging.getLogger(package_name).setLevel(level.upper())
