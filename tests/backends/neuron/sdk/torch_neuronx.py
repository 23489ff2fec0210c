"""Stands in for torch-neuronx 2.9, by its documentation. Graphs are torch.export's, which keep their shapes.

The host has two chips if NEURON_RT_VISIBLE_CORES is set, and none otherwise.
"""

import argparse
import fcntl
import os
import shlex
import zipfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

CORES = 4
failing = False  # As after a hardware error.

_compiler = argparse.ArgumentParser("neuronx-cc", allow_abbrev=False)
_compiler.add_argument("--target", choices=["inf2", "trn1", "trn1n", "trn2"])
_compiler.add_argument("--model-type", choices=["generic", "transformer", "unet-inference"])
_compiler.add_argument("--auto-cast", choices=["none", "matmult", "all"], default="none")
_compiler.add_argument("--auto-cast-type", choices=["bf16", "fp16", "tf32", "fp8_e4m3"], default="bf16")


@cache
def _own(lock):
    """A core belongs to the first process that takes it, until that ends."""
    fcntl.flock(os.open(lock, os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)


def start_runtime():
    """How many cores the process has."""
    try:
        span = [int(end) for end in os.environ["NEURON_RT_VISIBLE_CORES"].split("-")]
        cores = [range(CORES)[core] for core in range(span[0], span[-1] + 1)]
        for core in cores:
            _own(f"{os.environ['FAKE_NEURON_HOST']}/core-{core}")
    except (KeyError, IndexError, BlockingIOError):
        raise RuntimeError("The PyTorch Neuron Runtime could not be initialized.") from None
    return len(cores)


class _Graph:
    def __init__(self, program, cast):
        self._program, self._cast = program, cast

    def save(self, file, _extra_files=None):
        with Path(file).open("wb") as opened:
            torch.export.save(self._program, opened, extra_files={"cast": self._cast})

    def load(self):
        start_runtime()
        self._module = self._program.module()
        return self

    def __call__(self, *inputs):
        if failing:
            raise RuntimeError("Failed to execute the model status=1201")
        for given, traced in zip(inputs, self._program.example_inputs[0], strict=True):
            if (given.shape, given.dtype) != (traced.shape, traced.dtype):
                raise RuntimeError(f"received {given.shape} {given.dtype}, expected {traced.shape} {traced.dtype}")
        with torch.autocast("cpu", torch.bfloat16, enabled=self._cast != "none"):
            return self._module(*inputs)


def trace(
    func,
    example_inputs,
    *,
    input_output_aliases=None,
    compiler_workdir=None,
    compiler_args=None,
    partitioner_config=None,
    inline_weights_to_neff=True,
    cpu_backend=False,
):
    options = _compiler.parse_args(
        shlex.split(compiler_args) if isinstance(compiler_args, str) else compiler_args or []
    )
    if cpu_backend and not options.target:
        raise ValueError("cpu_backend needs --target in compiler_args")
    inputs = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
    graph = _Graph(torch.export.export(func, inputs), options.auto_cast)
    return graph if cpu_backend else graph.load()


@contextmanager
def neuron_cores_context(start_nc=-1, nc_count=-1):
    if max(start_nc, 0) + nc_count > start_runtime():
        raise ValueError(f"nc_count={nc_count} is not a valid number of NeuronCores")
    yield


def _load(file):
    if not zipfile.is_zipfile(file):
        raise RuntimeError("PytorchStreamReader failed reading zip archive")
    extra = {"cast": ""}
    with Path(file).open("rb") as opened:
        return _Graph(torch.export.load(opened, extra_files=extra), extra["cast"]).load()


torch.jit.load = _load  # As with the real one, graphs load only once this has been imported.
torch.jit.save = lambda graph, file: graph.save(file)  # The image's torch has it, and the newest does not.
