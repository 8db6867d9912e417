"""Structured logs, handed to the standard `opbench` logger so that the program decides their fate."""

import logging
from collections.abc import MutableMapping
from typing import Any

import structlog


def _render(_logger: object, _level: str, event: MutableMapping[str, Any]) -> str:
    return " ".join([str(event.pop("event")), *(f"{key}={value}" for key, value in event.items())])


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("opbench"),
    processors=[structlog.stdlib.filter_by_level, _render],
    wrapper_class=structlog.stdlib.BoundLogger,
)
