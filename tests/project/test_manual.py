"""Runs the commands and examples of the README and the how-to pages as they are written, on real weights."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import chdir, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.main import get_command

from examples.demo import SHAPES, draw, make_samples
from framequeue.cli.main import app
from tests.api.openai_clients import environment
from tests.support.servers import Site, eventually, free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/**/*.md"), *ROOT.glob("ops/*.md")])]
# The smaller captioner, which other tests download too, and with no tuning to wait for.
CATALOG = '[models.smolvlm2-256m]\ndefault_for = ["caption"]\nprecision = "exact"\n'
SERVERS = {"framequeue serve": 8000, "python receiver.py": 8001, "uvicorn web:app --port 8002": 8002}
CELERY_WORKER = "celery --app shop worker --concurrency 2"

pytestmark = [pytest.mark.timeout(900), pytest.mark.computing]


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


class Reader:
    """Someone at a terminal, who has some pictures and puts their own values for the pages' placeholders."""

    def __init__(self, site):
        self.site, self.folder = site, site.folder
        (library := self.folder / "Pictures").mkdir()
        make_samples(library)
        (library / "all-three.mp4").rename(self.folder / "clip.mp4")
        draw("a red circle").save(self.folder / "cat.jpg")
        self.ports = {port: free_port() for port in SERVERS.values()}
        self.own = {"~/Pictures": str(library), "smolvlm2-500m": "smolvlm2-256m"}
        self.own |= {str(port): str(free) for port, free in self.ports.items()}
        self.own["framequeue serve"] = f"framequeue serve --port {self.ports[8000]}"
        self.environment = site.environment | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        self.log = self.folder / "servers.log"

    def follow(self, page, only=lambda code: True):
        """Gives what was printed. Variables last until the page ends."""
        self.variables, self.names, printed = dict(self.environment), {}, ""
        for kind, written in filter(lambda block: only(block[1]), blocks(page)):
            code = re.sub("|".join(map(re.escape, self.own)), lambda found: self.own[found[0]], written)
            if named := re.match(r"# (\w+\.(py|toml))\n", code):
                (self.folder / named[1]).write_text(code)
            elif written.strip() in (*SERVERS, CELERY_WORKER):
                self.leave_running(code, self.ports.get(SERVERS.get(written.strip())))
            elif re.search(r"(?m)^(from|import) (langchain_openai|litellm)", code):
                printed += environment.run(code, self.folder)
            elif kind == "text":
                eventually(lambda lines=code: set(lines.splitlines()) <= set(self.log.read_text().splitlines()), 300)
            else:
                printed += {"sh": self.shell, "python": self.python}[kind](code)
        return printed

    def leave_running(self, command, port):
        with self.log.open("a") as log:
            process = self.site.spawn(shlex.split(command), env=self.variables, cwd=self.folder, stdout=log)
        eventually(lambda: not port or listens(port), 120, alive=process)

    def shell(self, code):
        # tests/project/test_packaging.py really installs the package, and really runs the demo.
        for extra in re.findall(r'(?m)^pip install -c constraints\.txt "\.\[(\w+)\]"$', code):
            assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        stand_ins = f'pip() {{ :; }}; make() {{ command make --dry-run -C {shlex.quote(str(ROOT))} "$@"; }}'
        script = f"{stand_ins}\n{code}\nenv -0 > variables"
        ended = subprocess.run(["bash", "-eac", script], env=self.variables, cwd=self.folder, stdout=subprocess.PIPE)
        assert ended.returncode == 0, ended.stdout.decode()
        self.variables = dict(x.split("=", 1) for x in (self.folder / "variables").read_text().split("\0") if x)
        return ended.stdout.decode()

    def python(self, code):
        with patch.dict(os.environ, self.variables), chdir(self.folder), redirect_stdout(StringIO()) as printed:
            exec(code, self.names)
        return printed.getvalue()


@pytest.fixture(scope="module")
def reader(tmp_path_factory, servers):
    """They have been through the README, whose `serve` still runs."""
    folder, minio = tmp_path_factory.mktemp("reader"), servers["minio"]
    (folder / "catalog.toml").write_text(CATALOG)
    bucket = {"endpoint_url": minio.url, "access_key": minio.access_key, "secret_key": minio.secret_key}
    with Site(folder, catalog=folder / "catalog.toml", **{f"input_s3_{x}": y for x, y in bucket.items()}) as site:
        reader = Reader(site)
        placeholders = ["https://s3.example.com", "YOUR_ACCESS_KEY", "YOUR_SECRET_KEY"]
        reader.own |= dict(zip(placeholders, bucket.values(), strict=True))
        reader.readme = reader.follow("README.md")
        yield reader


def test_the_readme(reader):
    for expected in (r"cat\.jpg: a (cat|dog) \d", "3 succeeded", r"0\.\d+  \S+circle\.jpg", "/#owner=", "no faults"):
        assert re.search(expected, reader.readme)
    job, end = json.JSONDecoder().raw_decode(reader.readme, reader.readme.index('{"id"'))
    assert len(job["result"]["embeddings"][0]) == 768
    assert re.search("(?i)red|circle", reader.readme[end:].splitlines()[0])


@pytest.mark.slow
def test_searching_photos(reader):
    (reader.folder / "index").rename(reader.folder / "first-index")
    (reader.folder / "Pictures" / "clip.mp4").hardlink_to(reader.folder / "clip.mp4")
    printed = reader.follow("docs/how-to/search-photos.md")
    found = re.findall(r"(?m)^-?[01]\.\d+ +\S+/(\S+)", printed)
    assert found[::3] == ["circle.jpg", "circle.jpg", "square.png"] and "4 vectors" in printed
    (reader.folder / "Pictures" / "clip.mp4").unlink()


@pytest.mark.slow
def test_captioning_a_bucket(reader, servers):
    s3 = servers["minio"].client
    for name in ("media", "results"):
        s3.create_bucket(Bucket=name)
    s3.upload_file(reader.folder / "cat.jpg", "media", "2026/cat.jpg")
    printed = reader.follow("docs/how-to/caption-a-bucket.md")
    assert re.search(r"(?is)cat\.jpg: [^\n]*(red|circle).*dry run: 1 inputs.*1 succeeded", printed)
    written = " ".join(x["Key"] for x in s3.list_objects_v2(Bucket="results", Prefix="captions/")["Contents"])
    assert all(name in written for name in (".parquet", "report.html"))


@pytest.mark.slow
def test_moderating_uploads(reader):
    reader.follow("docs/how-to/moderate-uploads.md")
    client, hook = reader.names["client"], f"http://127.0.0.1:{reader.ports[8001]}/"
    client.submit("classify", b"no picture", params={"labels": SHAPES}, metadata={"upload": "bad"}, webhook=hook)
    eventually(lambda: "upload bad review: The file cannot be read: it is not" in reader.log.read_text())

    # The receiver must also hold back a video that is unwanted only in its last scene.
    reader.python((reader.folder / "receiver.py").read_text().partition("class Receiver")[0])
    reader.names["UNWANTED"] = {SHAPES[-1]}
    params = {"labels": SHAPES, "segment_seconds": 2, "frames": 1, "sampling": "exact"}
    job = client.run("classify", reader.folder / "clip.mp4", params=params)
    assert re.match(r"review: \d+% unwanted from 4", reader.names["verdict"](job))


@pytest.mark.slow
def test_the_client_and_openai_pages(reader):
    printed = reader.follow("docs/client.md")
    assert re.search(r"(?i)\bred\b", printed) and printed.count(" 768\n") == 3 and printed.endswith("triangle.webp\n")
    printed = reader.follow("docs/openai.md")
    assert re.search(r"(?is)2 texts and a picture of 768 numbers.*\bred\b.*LangChain", printed)
    for name in ("LangChain", "LiteLLM"):
        assert re.search(rf"(?i){name}: [^\n]*\bred\b[^\n]*\n768 numbers", printed)


@pytest.mark.slow
def test_calling_from_celery(reader, site):
    reader.own["redis://localhost:6379/0"] = site.start_valkey().valkey.url.replace("unix://", "redis+socket://")
    printed = reader.follow("docs/how-to/call-from-celery.md").splitlines()
    assert re.search(r"(?i)\bred\b", printed[0])
    assert printed[1:] == ["{'a circle': 1, 'a square': 1, 'a triangle': 1}", "unsupported_media"]


@pytest.mark.slow
def test_calling_from_asyncio(reader):
    printed = reader.follow("docs/how-to/call-from-asyncio.md")
    assert re.search(r'(?is)"label":"a drawing","caption":"[^"]*\b(red|circle)\b.*cannot be read.* 422\n', printed)
    assert printed.count(" 768\n") == 3 and re.search(r"(?i)\bred\b", printed.splitlines()[-1])


def test_adding_a_model(site):
    printed = Reader(site).follow("docs/how-to/add-a-model.md")
    assert "my-captioner" in printed
    assert len(re.findall(r'(cat\.jpg|clip\.mp4): \{"level": [\d.]+, "dark": false\}', printed)) == 2


def test_deploying_as_far_as_it_needs_no_containers(site):
    Reader(site).follow("docs/deploy.md", only=lambda code: code.startswith("framequeue init"))
    assert all("FRAMEQUEUE_KEY=" in (site.folder / name).read_text() for name in (".env", "outside.env"))


def test_every_how_to_is_followed_here():
    assert all(f"docs/how-to/{page.name}" in Path(__file__).read_text() for page in ROOT.glob("docs/how-to/*.md"))


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken


def test_every_command_and_option_that_a_page_shows_exists():
    unknown = []
    for page in PAGES:
        for line in re.findall(r"(?m)(?:^|[`(])framequeue ([a-z][^`\n|&#()]*)", "\n".join(x for _, x in blocks(page))):
            command, words = get_command(app), line.split()
            while words and words[0] in getattr(command, "commands", {}):
                command = command.commands[words.pop(0)]
            known = {name for option in command.params for name in option.opts + option.secondary_opts}
            if hasattr(command, "commands") or set(re.findall(r"(?<![\w-])--[a-z][\w-]*", line)) - known:
                unknown.append(f"{page.name}: {line}")
    assert not unknown
