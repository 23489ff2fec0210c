"""What reaches a role's log."""

import json
import subprocess
import sys

import pytest

from framequeue.logs import redact

JOB = "0123456789abcdef" * 2
NOISY = f"""
import logging, os, sys, threading, warnings
from framequeue.logs import show_logs
show_logs(sys.argv[1])
secret = os.environ["PLUGIN_TOKEN"]
logging.getLogger("framequeue.x").info("job {JOB}: line one\\n%s", secret)
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.warning("the password is p@ss/word")
warnings.warn(secret)
print("printed", secret)
try:
    raise ValueError(secret)
except ValueError:
    logging.exception("caught")
(thread := threading.Thread(target=int, args=[secret])).start()
thread.join()
sys.exit("last words: " + secret)
"""


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:hunter2@valkey:6379/0 refused", "redis://[hidden]@valkey:6379/0 refused"),
        ("redis://:12/hunter2@valkey refused", "redis://[hidden]@valkey refused"),
        ("cannot reach https://me:hunter/2@s3.example", "cannot reach https://[hidden]@s3.example"),
        ("http://hooks.example:8000/secret@2x", "http://hooks.example:8000/[hidden]"),
        ("GET https://b.s3.example/k.jpg?X-Amz-Signature=abc failed", "GET https://b.s3.example/[hidden] failed"),
        ("HTTPS://me:pw@hooks.example/T0/B0/secret", "HTTPS://[hidden]@hooks.example/[hidden]"),
        ("http://hooks.example?token", "http://hooks.example/[hidden]"),
        ("retries exceeded with url: /k?sig=abc&se=1 (reset)", "retries exceeded with url: /k?[hidden] (reset)"),
        ("AWS4 Credential=AKIA/2027, Signature=abc", "AWS4 Credential=[hidden], Signature=[hidden]"),
        ("Bearer abcdefghijklmnop fq_abcdefghijklmnop", "Bearer [hidden] fq_[hidden]"),
        ("whsec_abcd+efgh/ijklmnop=", "whsec_[hidden]"),
        ("listening on http://127.0.0.1:8000/, for s3://photos/a b.jpg; is it there?", None),
    ],
)
def test_secrets_are_known_by_their_form(text, shown):
    assert redact(text) == (shown or text)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_way_of_writing_gets_a_secret_past(site, log_format):
    variables = {"PLUGIN_TOKEN": "open-sesame", "FRAMEQUEUE_REDIS_URL": "redis://:p%40ss%2Fword@127.0.0.1:1"}
    command = [sys.executable, "-c", NOISY, log_format]
    ended = subprocess.run(command, env=site.environment | variables, capture_output=True, text=True)
    log = ended.stderr + ended.stdout
    assert ("sesame" in log, "p@ss" in log) == (False, False)
    for said in ("password is", "UserWarning:", "printed", "ValueError:", "base 10: '", "last words:"):
        assert f"{said} [hidden]".replace("' ", "'") in log
    if log_format == "json":
        first, *_ = (json.loads(line) for line in log.splitlines())
        assert (first["job"], first["level"], first["message"]) == (JOB, "info", f"job {JOB}: line one\n[hidden]")
