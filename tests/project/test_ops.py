"""The alerts, the dashboard's queries and the Kubernetes manifests, through the programs that read them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from framequeue.local.programs import conda_program
from framequeue.settings import Settings
from tests.support.composed import ROOT
from tests.support.servers import CACHE

OPS = ROOT / "ops"


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    """From PATH, or else unpacked from Debian's package, since conda-forge's lacks it. apt needs no root for that."""
    unpacked = CACHE / "programs" / "debian-prometheus"
    program = Path(shutil.which("promtool") or unpacked / "usr/bin/promtool")
    if not program.exists():
        if not shutil.which("apt-get"):
            (pytest.fail if os.getenv("CI") else pytest.skip)("put promtool on PATH")
        (lists := (folder := tmp_path_factory.mktemp("apt")) / "lists").mkdir()
        apt = ["apt-get", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={folder}"]
        run(*apt, "update")
        run(*apt, "download", "^prom(etheus|tool)$", cwd=folder)
        unpacked.mkdir(parents=True, exist_ok=True)
        for package in folder.glob("*.deb"):
            run("dpkg", "--extract", package, unpacked)
    return program


@pytest.fixture(scope="module")
def manifests():
    built = run(conda_program("kustomize", "5.8.1", "kustomize", CACHE), "build", OPS / "kubernetes")
    return list(yaml.safe_load_all(built))


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


@pytest.mark.slow
def test_the_alerts_fire_when_they_should_and_only_then(promtool):
    run(promtool, "check", "rules", OPS / "alerts.yml")
    run(promtool, "test", "rules", Path(__file__).with_name("alerts.yml"))


def test_each_alert_has_its_section_in_the_runbook():
    alerts = re.findall(r"alert: (\w+)", (OPS / "alerts.yml").read_text())
    assert alerts == re.findall(r"^### (Framequeue\w+)", (OPS / "runbook.md").read_text(), re.MULTILINE)


@pytest.mark.slow
def test_the_queries_of_the_dashboard_and_the_scaler_parse(promtool, manifests, tmp_path):
    panels = json.loads((OPS / "grafana.json").read_text())["panels"]
    queries = [x["expr"] for panel in panels for x in panel["targets"]]
    queries += [x["metadata"]["query"] for y in of_kind(manifests, "ScaledObject") for x in y["spec"]["triggers"]]
    rules = [{"record": f"q{n}", "expr": x.replace("$__rate_interval", "1m")} for n, x in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run(promtool, "check", "rules", tmp_path / "rules.yml")


def test_the_scaled_worker_has_time_to_drain_and_the_settings_exist(manifests):
    (scaler,), (settings,) = of_kind(manifests, "ScaledObject"), of_kind(manifests, "ConfigMap")
    pods = {x["metadata"]["name"]: x["spec"]["template"]["spec"] for x in of_kind(manifests, "Deployment")}
    worker = pods[scaler["spec"]["scaleTargetRef"]["name"]]
    assert Settings().drain_seconds + 10 < worker["terminationGracePeriodSeconds"] < 120
    assert f'model="{worker["containers"][0]["args"][2]}"' in scaler["spec"]["triggers"][0]["metadata"]["query"]
    assert {name.removeprefix("FRAMEQUEUE_").lower() for name in settings["data"]} <= set(Settings.model_fields)
    assert all(pod["securityContext"]["runAsNonRoot"] for pod in pods.values())
    assert f"USER {worker['securityContext']['fsGroup']}\n" in (OPS.parent / "workers/cuda.Dockerfile").read_text()
