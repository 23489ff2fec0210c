"""The CUDA backend on a real GPU. On a host with only the model code, run it with `--noconftest`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from framequeue.backends.agreement import agreement
from framequeue.backends.cuda import tuning
from framequeue.backends.cuda.engines import FP32, HALVES
from framequeue.backends.cuda.runner import Runner
from framequeue.backends.devices import open_backend
from framequeue.backends.fixed_sizes import Buckets, forward_parts
from framequeue.catalog import load_catalog
from framequeue.models import Frames, Request, sample_pictures
from framequeue.schema.errors import SetupError
from framequeue.settings import Settings
from tasks.sharpness import Sharpness, SharpnessParams

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no NVIDIA GPU")

PICTURES = sample_pictures((64, 64))
ROWS = np.random.default_rng(0).normal(size=(100, 512, 256)).astype(np.float32)
# No width here is a power of two or a whole number of tiles, as in so400m.
SHAPE = {"hidden_size": 144, "intermediate_size": 528, "num_hidden_layers": 2, "num_attention_heads": 2}


def entry(**changes):
    return load_catalog(None)["siglip-base"].model_copy(update={"device": "cuda:0", "batch_size": 16} | changes)


def backend(**changes):
    return open_backend(entry(**changes), Settings(), lambda step: None)


def on_the_cpu(module, rows):
    with torch.no_grad():
        return module.eval()(torch.tensor(rows)).numpy()


def in_a_new_process(code, **variables):
    command = [sys.executable, "-c", f"from tests.backends.test_cuda import *\n{code}"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)


class Tower(torch.nn.Module):
    """It gives a vector for each patch, as a captioner's tower does."""

    def __init__(self, kind="Siglip"):
        super().__init__()
        torch.manual_seed(0)
        config = getattr(transformers, f"{kind}VisionConfig")(image_size=64, patch_size=8, **SHAPE)
        self.tower = getattr(transformers, "SiglipVisionModel" if kind == "Siglip" else f"{kind}VisionTransformer")(
            config
        )
        for name, weight in self.named_parameters():
            if "bias" in name or "norm" in name:  # They start as 0 and 1, which would hide a kernel that ignored them.
                weight.data += torch.randn_like(weight) / 4

    def forward(self, pixels):
        return self.tower(pixels.permute(0, 3, 1, 2).to(self.tower.dtype) / 127.5 - 1).last_hidden_state


class Wide(torch.nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.gain, self.up, self.down = gain, torch.nn.Linear(256, 2048), torch.nn.Linear(2048, 256)

    def cast(self, rows):
        return rows.to(self.up.weight.dtype)

    def forward(self, rows):
        return self.down(self.up(self.cast(rows) * self.gain))


@pytest.mark.parametrize("kind", ["Siglip", "SmolVLM"])
def test_every_engine_agrees_with_fp32_on_the_cpu(kind):
    tower = Tower(kind)
    expected = on_the_cpu(tower, PICTURES)
    refined = [engine for half in HALVES for engine in half.refinements(tower, fp8=True)]
    assert refined
    for engine in (FP32, *HALVES, *refined):
        results = Runner(engine.convert(tower, "cuda:0"), PICTURES[0], Buckets((8,)), "cuda:0")(PICTURES)
        worst = agreement(results, expected).min()
        assert (results.dtype, results.shape) == (np.float32, (12, 64, 144))
        if engine.fp8:
            assert 0.997 < worst < 0.99999, engine.name  # Any closer, and nothing was in FP8.
        else:
            assert worst > (0.9997 if engine.dtype == torch.bfloat16 else 0.99999), engine.name


def test_any_number_of_rows_comes_back_in_order():
    forward, expected = backend().compile("net", Wide, ROWS[:8]), on_the_cpu(Wide(), ROWS)
    assert sorted(forward.graphs) == [1, 2, 3, 4, 6, 8, 12, 16]
    results = {count: forward(ROWS[-count:]) for count in (100, 1, 5, 16, 17, 33)}
    for count, rows in results.items():  # Checked afterwards, so that a result that shares a buffer shows.
        assert agreement(rows, expected[-count:]).min() > 0.99999
    assert np.array_equal(forward_parts(forward, [ROWS[:1], ROWS[1:40], ROWS[40:]]), results[100])


class Floating(Wide):
    def cast(self, rows):
        return rows.float()


@pytest.mark.parametrize(
    ("build", "precision", "chosen", "least"),
    [
        (Wide, "auto", "cuda-fp16", 0.99999),
        (lambda: Wide(gain=1e5), "auto", "cuda-bf16", 0.9999),
        (Floating, "auto", "cuda-fp32", 1 - 1e-10),
        (Wide, "exact", "cuda-fp32", 1 - 1e-10),  # TF32 would miss this by far.
    ],
    ids=["usual", "overflows fp16", "casts to fp32 itself", "exact"],
)
def test_the_choice_of_precision(build, precision, chosen, least, monkeypatch):
    monkeypatch.setattr(tuning, "WORTHWHILE", 0)  # Agreement alone decides, and no timing.
    used = backend(precision=precision)
    results = used.compile("net", build, ROWS[:8])(ROWS[8:12])
    assert used.precisions == {"net": chosen}
    assert agreement(results, on_the_cpu(build(), ROWS[8:12])).min() > least


@pytest.mark.parametrize("options", [{}, {"fp8": True}])
def test_fp8_is_tried_only_when_asked_for(options):
    used = backend(options=options)
    used.compile("net", Tower, PICTURES)
    fp8 = ["cuda-fp16-fp8"] if options and torch.cuda.get_device_capability() >= (8, 9) else []
    assert [trial.engine for trial in used.trials["net"]] == ["cuda-fp32", "cuda-fp16", "cuda-fp16-fused", *fp8]


def test_token_ids():
    table, ids = torch.nn.Embedding(70_000, 8), np.array([[69_999, 0], [1, 65_537], [2049, 5]])
    assert agreement(backend().compile("table", lambda: table, ids)(ids), on_the_cpu(table, ids)).min() > 0.99999


def test_the_example_plug_in_gives_what_it_does_on_the_cpu():
    request = Request(
        "sharpness", SharpnessParams(), [Frames("image", x[None], None) for x in sample_pictures((256, 256))]
    )
    answers = []
    for device in ("cuda:0", "cpu"):
        model = Sharpness(entry())
        model.load(backend(device=device, precision="exact" if device == "cpu" else "auto"))
        answers.append(model.run([request])[0]["sharpness"])
    assert answers[0] == pytest.approx(answers[1], rel=1e-4)


class Greedy(torch.nn.Module):
    """Asks for more memory than any GPU has, for a pass of more than `most` rows."""

    most = 5

    def __init__(self, capturable):
        super().__init__()
        self.capturable = capturable

    def forward(self, rows):
        if len(rows) > self.most:
            torch.empty(2**42, device=rows.device)
        return rows * 2 if self.capturable else rows * torch.ones(1).item() * 2


@pytest.mark.parametrize("capturable", [True, False], ids=["while loading", "while running"])
def test_out_of_memory_halves_the_pass(capturable):
    forward = backend().compile("net", lambda: Greedy(capturable), ROWS[:2])
    assert np.array_equal(forward(ROWS), ROWS * 2)
    assert (forward.buckets.largest, bool(forward.graphs)) == (4, capturable)


def test_a_module_that_breaks_its_capture_still_runs():
    class Waiting(Wide):
        def cast(self, rows):
            torch.cuda.synchronize()
            return super().cast(rows)

    for build, graphed in ((Waiting, False), (Wide, True)):
        forward = backend().compile("net", build, ROWS[:8])
        assert agreement(forward(ROWS[:20]), on_the_cpu(Wide(), ROWS[:20])).min() > 0.99999
        assert bool(forward.graphs) == graphed
    assert torch.randn(2, device="cuda").isfinite().all()  # A decoder that samples needs the generator afterwards.


def test_a_model_too_large_for_the_gpu_is_refused():
    with pytest.raises(SetupError, match="needs 9000 GB of GPU memory and cuda:0 has"):
        backend(memory_gb=9000)


def test_a_missing_gpu_is_refused():
    with pytest.raises(SetupError, match=r"'cuda:99' is missing; the choices.* are cuda:0"):
        backend(device="cuda:99")


def test_a_host_with_no_compiler_runs_in_plain_fp16(tmp_path):
    code = """
used = backend()
results = used.compile("net", Tower, PICTURES)(PICTURES)
print([trial.engine for trial in used.trials["net"]], agreement(results, on_the_cpu(Tower(), PICTURES)).min() > 0.9999)
"""
    ended = in_a_new_process(code, CC=str(tmp_path / "absent"), TRITON_CACHE_DIR=str(tmp_path))
    assert ended.stdout == "['cuda-fp32', 'cuda-fp16'] True\n", ended.stderr


def test_only_a_broken_context_ends_the_process():
    code = """
used, ids = backend(), np.array([[0], [3]])
forward = used.compile("table", lambda: torch.nn.Embedding(4, 8), ids)
for name, rows in (("a wrong shape", np.zeros((2, 5), int)), ("an id beyond the table", ids + 4)):
    try:
        forward(rows)
    except Exception:
        used.check_health()
        print("survived", name, forward(ids).shape, flush=True)
"""
    ended = in_a_new_process(code)
    assert (ended.returncode != 0, ended.stdout) == (True, "survived a wrong shape (2, 1, 8)\n"), ended.stderr
    assert "the CUDA context on cuda:0 is broken" in ended.stderr
