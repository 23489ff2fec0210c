"""LangChain and LiteLLM, in an environment of their own.

LiteLLM needs an older cachetools than our pins have, and LangChain would add its tracing client to every run of pytest.
"""

import hashlib
import select
import socket
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.support.servers import CACHE

PINS = Path(__file__).with_name("requirements.txt")
GUARD = Path(__file__).with_name("loopback_only.py")
# LiteLLM would fetch a price list as it is imported, and read any .env above it.
QUIET = {"LITELLM_OFFLINE_MODE": "true", "LITELLM_MODE": "PRODUCTION", "LANGSMITH_TRACING": "false"}


def installed():
    digest = hashlib.sha256(PINS.read_bytes() + sys.version.encode()).hexdigest()[:12]
    (home := CACHE / "programs" / f"openai-clients-{digest}").mkdir(parents=True, exist_ok=True)
    with FileLock(home.parent / "openai-clients.lock"):
        if not ((home / ".complete").exists() and (home / "bin" / "python").exists()):
            uv = [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, home], check=True)
            subprocess.run([*uv, "pip", "sync", "--python", home, "--compile-bytecode", PINS], check=True)
            (home / ".complete").touch()
    return home


def run(code, folder, **variables):
    """Gives what the code printed. It gets none of our variables, so no key or tracing of a developer's."""
    home = installed()
    # LiteLLM ships the vocabulary that LangChain would have tiktoken download.
    (vocabularies,) = home.glob("lib/*/site-packages/litellm/litellm_core_utils/tokenizers")
    variables |= QUIET | {"TIKTOKEN_CACHE_DIR": str(vocabularies), "HOME": str(folder)}
    with socket.create_server(("127.0.0.1", 0)) as trap:  # For compiled code, whose sockets Python does not see.
        variables |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{trap.getsockname()[1]}")
        variables["NO_PROXY"] = "localhost,127.0.0.1"
        command = [home / "bin" / "python", "-P", GUARD]
        ended = subprocess.run(command, input=code, env=variables, cwd=folder, capture_output=True, text=True)
        assert not select.select([trap], [], [], 0)[0], "it tried to reach another host"
    assert ended.returncode == 0, ended.stderr
    return ended.stdout
