"""The default model at default settings, through the queue, on real videos and photos."""

import json
import random
import re
from statistics import fmean

import pytest

from framequeue.catalog import load_catalog
from framequeue.models.image_text.model import default_prompt
from tests.models.generation.files import shown_whole
from tests.models.generation.reference import ImageText
from tests.support.inputs import REAL_MEDIA
from tests.support.servers import Site

pytestmark = [
    pytest.mark.computing,
    pytest.mark.skipif(not REAL_MEDIA.is_dir(), reason="the real media is absent"),
    pytest.mark.timeout(1800),
    pytest.mark.slow,
]

# Model-labelled: words of which a right caption has one.
SUBJECTS = {
    "baseball.mp4": "baseball|pitcher",
    "bottles.mp4": "bottle",
    "cars_overhead.mp4": "cars?\\b|vehicle",
    "cockatoo_720p.mp4": "cockatoo|parrot|bird",
    "cup_game_720p.mp4": "cups",
    "dog_fetch_720p.mp4": "dog|puppy",
    "flower_opening.mp4": "flower|bloom",
    "kettle_720p.mp4": "kettle|teapot",
    "letter_blocks_720p.mp4": "block|cube",
    "old_film.mp4": "\\b(wo)?m[ae]n\\b|people",
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("captions")) as site:
        yield site.listen("serve")


def results(service, requests, task):
    jobs = {path: service.submit(path, task=task, params=params) for path, params in requests.items()}
    return {path: service.finished(job, 1700)["result"] for path, job in jobs.items()}


@pytest.fixture(scope="module")
def captions(service):
    paths = [REAL_MEDIA / "videos" / name for name in SUBJECTS] + sorted((REAL_MEDIA / "photos").iterdir())
    return results(service, {path: {} for path in paths}, "caption")


def test_no_default_caption_is_cut(captions):
    whole = [x["finish_reason"] == "stop" and re.search(r'[.!?]"?$', x["text"]) for x in captions.values()]
    assert len(whole) == 40 and all(whole)


def test_videos_get_captions_about_what_they_show(captions):
    texts = {path.name: result["text"] for path, result in captions.items() if path.name in SUBJECTS}
    print(*texts.items(), sep="\n")
    assert sum(bool(re.search(SUBJECTS[name], text, re.IGNORECASE)) for name, text in texts.items()) >= 8


def test_next_tokens_agree_with_fp32(captions):
    """On the photos and the last two videos; `benchmarks.captions` compares all ten videos."""
    entry = load_catalog(None)["smolvlm2-500m"]
    plain, agreed = ImageText(entry.source, revision=entry.revision), []
    for path, result in list(captions.items())[8:]:
        shown = shown_whole(path)
        agreed += plain.agreement(shown, default_prompt(shown.kind), result)
    print(f"{fmean(agreed):.1%} of {len(agreed)} tokens")
    assert fmean(agreed) >= 0.95


def test_score_picks_the_subject_among_four(service):
    labels = json.loads((REAL_MEDIA / "labels.json").read_bytes())["labels"]
    labels = {REAL_MEDIA / name: label for name, label in labels.items() if name.startswith("photos/")}
    requests = {}
    for path, label in labels.items():
        choices = [label, *random.Random(label).sample(sorted(set(labels.values()) - {label}), 3)]
        requests[path] = {
            "prompt": "What is the main subject of this photo? Answer briefly.",
            "continuations": [x.capitalize() for x in choices],
        }
    best = {
        path.name: max(range(4), key=lambda index: result["scores"][index]["logprob"])
        for path, result in results(service, requests, "score").items()
    }
    wrong = [name for name, index in best.items() if index]
    print(f"wrong: {wrong}")
    assert len(best) - len(wrong) >= 27
