"""Each engine runs here whether or not it would be fast here, and the tuner holds them all to fp32."""

import gc
import importlib
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch

from framequeue.backends.agreement import DECODER_LIMITS, Trial, agreement
from framequeue.backends.cpu import backend as cpu_backend
from framequeue.backends.cpu import subjects
from framequeue.backends.cpu.engines import ENGINES, EXPORTED, OnnxRuntime, eager, export, spread, trace_rows
from framequeue.backends.cpu.subjects import EAGER
from framequeue.backends.cpu.tuning import Tuning, qualify
from framequeue.catalog import load_catalog
from framequeue.settings import Settings

pytestmark = pytest.mark.computing

SAMPLES = np.random.default_rng(0).normal(size=(8, 24, 128)).astype(np.float32)


def network(seed=0):
    """It has a few huge channels, as real transformers do, and a width that no group size divides."""
    torch.manual_seed(seed)
    norm = torch.nn.LayerNorm(128)
    torch.nn.init.normal_(norm.bias)
    norm.weight.data[::50] = 10
    return torch.nn.Sequential(norm, torch.nn.Linear(128, 272), torch.nn.GELU(), torch.nn.Linear(272, 128)).eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    export(lambda: trace_rows(network(), SAMPLES), folder / EXPORTED)
    return folder


@pytest.fixture
def backend(tmp_path):
    entry = load_catalog(None)["siglip-base"].model_copy(update={"batch_size": 3})
    return lambda: cpu_backend.CpuBackend(entry, Settings(cache=tmp_path), lambda step: None)


@pytest.mark.parametrize("name", ENGINES)
def test_engines_agree_with_fp32(exported, name):
    results, expected = ENGINES[name].open(exported, 2)(SAMPLES), eager(network(), 2)(SAMPLES)
    assert agreement(results, expected).min() > 0.999
    if "int8" in name:
        assert np.abs(results - expected).max() > 1e-4  # Or nothing was quantised.


@pytest.mark.parametrize("count", [1, 3, 4, 9, 17, 40])
def test_rows_spread_over_cores_come_back_in_order(count):
    rows = np.arange(count)
    assert list(spread(lambda part: -part, lambda part: -part, cores=4)(rows)) == list(-rows)


def test_a_fast_engine_with_wrong_answers_loses(tmp_path, monkeypatch):
    class Careless(OnnxRuntime):
        def open(self, folder, threads):
            return lambda rows: rows

    monkeypatch.setattr(subjects, "ENGINES", {"careless": Careless("careless", "careless")})
    tuning = qualify(subjects.Network(network, SAMPLES, 1), tmp_path, 1, lambda step: None)
    assert ([trial.faithful() for trial in tuning.trials], tuning.contenders) == ([False, True], [EAGER])


@pytest.mark.parametrize(
    ("cosines", "for_a_network", "for_a_decoder"),
    [
        ({"mean_cosine": 0.9995, "worst_cosine": 0.999, "alone_cosine": 1}, True, True),
        ({"worst_cosine": 0.98}, False, False),
        ({"alone_cosine": 0.999}, False, True),
        ({"alone_cosine": 0.99}, False, False),
    ],
)
def test_one_bad_row_or_a_result_that_depends_on_its_batch_is_unfaithful(cosines, for_a_network, for_a_decoder):
    trial = Trial(engine="", rows_per_second=1, **cosines)
    assert (trial.faithful(), trial.faithful(DECODER_LIMITS)) == (for_a_network, for_a_decoder)


def test_agreement_sees_scale_and_nan():
    assert list(agreement(np.array([[2.0], [0], [np.nan]]), np.array([[1.0], [0], [1]]))) == [0.8, 1, 0]


@pytest.fixture
def graphs_win(monkeypatch):
    """A module this small may be quickest in torch, which keeps no graph. Gives the list of tunings."""
    tunings = []

    def only_export(subject, folder, threads, report):
        assert "onnxruntime-int8" in subject.prepare(folder)
        ENGINES[winner := "onnxruntime-int8"].graph(folder)
        tunings.append(Tuning(trials=[], contenders=[winner], winner=winner, settled=True))
        return tunings[-1]

    monkeypatch.setattr(cpu_backend, "qualify", only_export)
    return tunings


def test_the_choice_is_cached_until_the_weights_change(backend, graphs_win):
    for seed, count in ((0, 1), (0, 1), (1, 2)):
        forward = backend().compile("net", lambda seed=seed: network(seed), SAMPLES)
        assert agreement(forward(SAMPLES), eager(network(seed), 1)(SAMPLES)).min() > 0.999
        assert len(graphs_win) == count


def test_exporting_keeps_no_weights_in_memory(tmp_path):
    weight = weakref.ref((module := network())[1].weight)
    export(partial(trace_rows, module, SAMPLES), tmp_path)
    del module
    gc.collect()
    assert weight() is None


def test_an_edit_that_leaves_the_samples_answers_alone_takes_effect(backend, graphs_win):
    for limit, count in ((50, 1), (50, 1), (20, 2)):
        forward = backend().compile("net", lambda limit=limit: torch.nn.Hardtanh(-limit, limit), SAMPLES)
        assert (forward(SAMPLES * 100).max(), len(graphs_win)) == (limit, count)


def test_an_edit_takes_effect_although_the_key_stays(backend, graphs_win, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for limit, count in ((500, 1), (500, 1), (20, 2)):
        (tmp_path / "clipping.py").write_text(f"import torch\nbuild = lambda: torch.nn.Hardtanh(0, {limit})")
        monkeypatch.delitem(sys.modules, "clipping", raising=False)
        forward = backend().compile("net", importlib.import_module("clipping").build, SAMPLES, key="weights")
        assert (forward(SAMPLES * 1000).max(), len(graphs_win)) == (limit, count)


def test_a_module_that_cannot_be_exported_stays_in_fp32(backend):
    class Branching(torch.nn.Module):
        def forward(self, rows):
            return torch.from_numpy(np.array([sorted(row.flatten().tolist())[:2] for row in rows]))

    used = backend()
    results = used.compile("net", Branching, SAMPLES)(SAMPLES)
    assert (used.precisions, results[0, 0]) == ({"net": EAGER}, SAMPLES[0].min())
