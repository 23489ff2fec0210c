"""`framequeue doctor` and `--help`."""

import json
import subprocess
import sys

from framequeue.client.local import running
from framequeue.processes import python_command
from tests.support.servers import free_port


def faults(site, *arguments):
    """Each area's faults, with their advice."""
    ended = site.command("doctor", "--json", *arguments)
    found = [x for x in map(json.loads, ended.stdout.splitlines()) if x["level"] == "fault"]
    assert ended.returncode == bool(found) and all(x["advice"] for x in found), ended.stderr
    return {x["area"]: f"{x['text']} -> {x['advice']}" for x in found}


def test_a_sound_set_up_has_no_faults(service):
    ended = service.site.command("doctor")
    assert ended.returncode == 0, ended.stdout
    passed = {line.split()[1] for line in ended.stdout.splitlines() if line.startswith("ok")}
    assert passed >= {"redis", "storage", "devices", "models", "service", "workers"}


def test_a_hosts_faults_are_all_named_at_once(site):
    (catalog := site.folder / "models.toml").write_text(
        '[models.mine]\nclass = "stand_ins:Echo"\nsource = "./absent"\ndevice = "neuron:998"'
    )
    site.values |= {"catalog": catalog, "storage_url": catalog / "store"}
    site.values["redis_url"] = f"redis://:hidden-password@127.0.0.1:{free_port()}"
    found = faults(site)
    assert "FRAMEQUEUE_REDIS_URL" in found["redis"] and "FRAMEQUEUE_STORAGE_URL" in found["storage"]
    assert "neuron:998" in found["devices"] and "absent" in found["models"]
    environment = site.environment | {"FRAMEQUEUE_CATLOG": "x"}
    printed = subprocess.run(
        python_command("framequeue", "doctor"), env=environment, capture_output=True
    ).stdout.decode()
    assert "did you mean FRAMEQUEUE_CATALOG" in printed and "hidden-password" not in printed
    assert not running(site.settings.data)


def test_a_services_faults(site, service):
    assert "cannot reach" in faults(site, "--url", f"127.0.0.1:{free_port()}")["service"]
    assert "FRAMEQUEUE_KEY" in faults(site, "--url", service.url)["service"]
    api = site.start_valkey().listen("api")
    api.submit("words")
    for arguments in ([], ["--url", api.base_url]):
        assert list(found := faults(site, *arguments)) == ["workers"]
        assert "1 jobs wait" in found["workers"] and "framequeue worker --model echo" in found["workers"]


def test_help_imports_nothing_heavy():
    heavy = ["pydantic", "httpx", "rich", "numpy", "redis", "framequeue.client"]
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import framequeue.__main__"
    for command in ([], ["submit"], ["keys", "create"]):
        printed = subprocess.check_output([sys.executable, "-c", code, *command, "--help"], text=True)
        assert printed.startswith("Usage: framequeue")
