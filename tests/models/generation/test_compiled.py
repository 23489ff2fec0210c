"""Decoders at `precision = "auto"` on a CPU. `test_families` holds the traced graph itself to `generate`."""

import pytest

from framequeue.backends.agreement import DECODER_LIMITS
from framequeue.backends.cpu import contest, subjects, tuning
from framequeue.backends.cpu.backend import CpuBackend
from framequeue.backends.cpu.engines import STEP_ENGINES, eager
from framequeue.models import loading
from tests.models.generation.checkpoints import CLASSES, llava, qformer_video, qwen3_5
from tests.models.generation.driving import answer, load, picture

pytestmark = [pytest.mark.computing, pytest.mark.slow]


@pytest.fixture(autouse=True)
def promising_engines_win(tmp_path, monkeypatch):
    """Models this small could be quickest in any engine. Their towers are not what is tested here."""
    monkeypatch.setenv("FRAMEQUEUE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "HOPELESS", 1e9)
    monkeypatch.setattr(contest, "is_quiet", lambda threads: True)
    monkeypatch.setattr(contest, "outruns", lambda *_: False)
    monkeypatch.setattr(CpuBackend, "compile", lambda self, name, build, samples, key: eager(build().eval(), 1))


def test_every_engine_is_faithful_and_a_second_start_reads_no_weights(checkpoint, tmp_path, monkeypatch):
    first = load(CLASSES[qformer_video], checkpoint(qformer_video), precision="auto")
    (file,) = tmp_path.glob("compiled/*/tuning.json")
    trials = tuning.Tuning.model_validate_json(file.read_text()).trials[:-1]
    engines = [name for name, engine in STEP_ENGINES.items() if engine.suits_machine()]
    assert [trial.engine for trial in trials if trial.faithful(DECODER_LIMITS)] == engines

    monkeypatch.setattr(loading, "load_decoder", lambda *_, **__: pytest.fail("the weights were read"))
    second = load(CLASSES[qformer_video], checkpoint(qformer_video), precision="auto")
    assert first.backend.precisions == second.backend.precisions == {"decoder": engines[0]}
    options = {"temperature": 1, "seed": 5, "max_new_tokens": 80}
    assert answer(first, picture(first), **options) == answer(second, picture(second), **options)


def test_a_model_that_sees_by_itself_reads_in_torch_and_steps_in_a_graph(checkpoint):
    model, exact = (load(CLASSES[llava], checkpoint(llava), precision=x) for x in ("auto", "exact"))
    assert model.backend.precisions["decoder"] in STEP_ENGINES
    assert model.backend.precisions["prompt reader"] == "onednn-int8"
    ours, theirs = (answer(x, picture(x), task="score", continuations=[" a photo of a dog"]) for x in (model, exact))
    assert ours["scores"][0]["logprobs"] == pytest.approx(theirs["scores"][0]["logprobs"], abs=0.15)


@pytest.mark.parametrize(("make", "room_needed"), [(qwen3_5, 1), (qformer_video, 1e12)], ids=["own state", "too large"])
def test_a_model_that_cannot_be_exported_gets_faster_layers(checkpoint, monkeypatch, make, room_needed):
    monkeypatch.setattr(subjects, "MEMORY_TO_EXPORT", room_needed)
    model = load(CLASSES[make], checkpoint(make), precision="auto")
    assert model.backend.precisions == {"decoder": "onednn-int8"}
    assert answer(model, picture(model), max_new_tokens=5)["usage"]["completion_tokens"] == 5
