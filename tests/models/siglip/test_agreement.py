"""Default settings against fp32 transformers, on real photos, through the queue."""

import json

import pytest
from PIL import Image

from framequeue.media import open_media
from tests.models.siglip.reference import Reference, cosines
from tests.support.inputs import REAL_MEDIA

# A first run downloads and tunes so400m, and its fp32 reference takes seconds a picture.
pytestmark = [
    pytest.mark.skipif(not REAL_MEDIA.is_dir(), reason="the real media is absent"),
    pytest.mark.timeout(1500),
    pytest.mark.computing,
]

SENTENCES = [
    "Two People walk along a rainy street at night, holding an umbrella!",
    "Ein Hund spielt im Garten",
    "receipt: 3 x coffee @ $4.50 (paid) and/or <none>",
    "東京タワーの夜景",
    "word " * 100,
    "",
]


def upright(path) -> Image.Image:
    with path.open("rb") as file, open_media(file) as media:
        return media.read()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["siglip2-base", "siglip-base", "siglip-so400m"])
def test_agreement(service, model, tmp_path):
    subjects = json.loads((REAL_MEDIA / "labels.json").read_text())["labels"]
    photos = [REAL_MEDIA / name for name in subjects if name.startswith("photos/")]
    labels = [subjects[f"photos/{path.name}"] for path in photos]
    pictures = [*photos, tmp_path / "black.png", tmp_path / "white.png"]
    for path in pictures[len(photos) :]:  # Flat pictures are the hardest for int8.
        Image.new("RGB", (640, 480), path.stem).save(path)
    texts = [f"a photo of {label}." for label in labels] + SENTENCES

    def run(inputs, task, field, **params):
        jobs = [service.submit(given, task=task, model=model, params=params) for given in inputs]
        return [service.finished(job, wait=1200)["result"][field][0] for job in jobs]

    ours = {"pictures": run(pictures, "embed", "embeddings"), "texts": run(texts, "embed", "embeddings")}
    rankings = run(photos, "classify", "labels", labels=labels)

    reference = Reference(model)
    theirs = {"pictures": reference.pictures([upright(path) for path in pictures]), "texts": reference.texts(texts)}
    best = reference.logits(theirs["pictures"][: len(photos)], theirs["texts"][: len(labels)]).argmax(axis=1)
    differing = sum(ranking[0]["label"] != labels[index] for ranking, index in zip(rankings, best, strict=True))
    agreement = {kind: cosines(ours[kind], theirs[kind]) for kind in ours}
    figures = {kind: f"{x.mean():.5f} / {x.min():.5f}" for kind, x in agreement.items()}
    print(model, service.workers(model)[0]["facts"]["number_types"], figures, f"classify differs on {differing}")
    for values in agreement.values():
        assert values.mean() >= 0.998
        assert 0.99 <= values.min() <= values.max() <= 1.0001
    assert differing <= 1
