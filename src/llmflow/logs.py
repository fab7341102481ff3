"""JSON log lines. Give a line its fields with `extra={...}`; never a secret or a prompt."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

_BUILT_IN = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_LEVELS = {"WARNING": "WARN", "CRITICAL": "ERROR"}  # as v0.2.0 spells them


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat().replace("+00:00", "Z"),
            "level": _LEVELS.get(record.levelname, record.levelname),
            "msg": record.getMessage(),
        }
        line.update((name, value) for name, value in vars(record).items() if name not in _BUILT_IN)
        if record.exc_info and record.exc_info[1] is not None:
            # The type and the place only: an unforeseen exception's text may quote a prompt or a secret.
            error = record.exc_info[1]
            line["exception"] = type(error).__name__
            line["at"] = [f"{f.filename}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)]
        return json.dumps(line, default=str)


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("llmflow").setLevel(level)
    logging.captureWarnings(True)
