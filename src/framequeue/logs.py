"""A role's log, as text or JSON lines, with no secret or signed address in it."""

import json
import logging
import os
import re
import sys
import threading
from datetime import UTC, datetime
from functools import cache
from typing import Any, TextIO
from urllib.parse import unquote

HIDDEN = "[hidden]"
SECRET_VARIABLE = re.compile(r"(KEY|KEY_ID|SECRET|TOKEN|PASSWORD)$")
SHORTEST_SECRET = 6  # Hiding a shorter one wherever it occurs would garble ordinary words.
SECRET_FORMS = [
    # People leave a slash in a password unescaped. What looks like a port and a path is no password, except in Redis's.
    (re.compile(r"(\bredis\S{0,8}://)\S*@"), rf"\1{HIDDEN}@"),
    (re.compile(r"(://)(?:[^\s/:\[]*:(?!\d+[/?#])\S*|[^\s/]*)@"), rf"\1{HIDDEN}@"),
    # The path goes too: it is the whole secret of many a webhook.
    (re.compile(r"(?i)(https?://[^\s/?#]*)[/?#]\S*\w\S*"), rf"\1/{HIDDEN}"),
    (re.compile(r"\?[^\s=?]+=\S*"), f"?{HIDDEN}"),
    (re.compile(r"(?i)((?:signature|credential|security-token)=)[^\s,&]+"), rf"\1{HIDDEN}"),
    (re.compile(r"(\b[Bb]earer |\bwhsec_|\bfq_)[\w.~+/=-]{12,}"), rf"\1{HIDDEN}"),
]
IDS = {"job": re.compile(r"\bjob ([0-9a-f]{32})\b"), "batch": re.compile(r"\b(batch_[0-9a-f]{32})\b")}

jobs_log = logging.getLogger("framequeue.jobs")


@cache
def _known_secrets() -> list[str]:
    """The longest first, since one may hold another."""
    found = {value for name, value in os.environ.items() if SECRET_VARIABLE.search(name)}
    for password in re.findall(r"://[^:\s]*:(\S+)@", os.environ.get("FRAMEQUEUE_REDIS_URL", "")):
        found |= {password, unquote(password)}
    return sorted((secret for secret in found if len(secret) >= SHORTEST_SECRET), key=len, reverse=True)


def redact(text: str) -> str:
    for secret in _known_secrets():
        text = text.replace(secret, HIDDEN)
    for form, replacement in SECRET_FORMS:
        text = form.sub(replacement, text)
    return text


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = redact(record.getMessage())
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
            **{name: found[1] for name, form in IDS.items() if (found := form.search(message))},
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = redact(self.formatException(record.exc_info))
        return json.dumps(line)


class _LoggedStream:
    """Stands in for a standard stream, since libraries, plug-ins and Python's own tracebacks write straight to it."""

    def __init__(self, stream: TextIO, name: str, level: int, formatter: logging.Formatter) -> None:
        self._stream = stream
        self._record = {"name": name, "levelname": logging.getLevelName(level)}
        self._formatter = formatter
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        *lines, rest = (getattr(self._unfinished, "line", "") + text).split("\n")
        self._unfinished.line = rest.rpartition("\r")[2]  # A progress bar draws over itself.
        for line in lines:
            self._stream.write(self._formatter.format(logging.makeLogRecord(self._record | {"msg": line})) + "\n")
            self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def show_logs(log_format: str) -> None:
    """Once in a process. Only JSON has a line for each job."""
    as_json = log_format == "json"
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("framequeue").setLevel(logging.INFO)
    jobs_log.setLevel(logging.INFO if as_json else logging.ERROR)
    formatter = _Json() if as_json else _Text()
    sys.stdout = _LoggedStream(sys.stdout, "stdout", logging.INFO, formatter)
    sys.stderr = _LoggedStream(sys.stderr, "stderr", logging.WARNING, formatter)
