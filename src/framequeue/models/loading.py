"""Checkpoints as transformers models. A missing weight is an error, and no code is unpickled or run."""

import itertools
import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock, Timeout

from framequeue.backends.base import Backend
from framequeue.backends.cpu.machine import free_memory
from framequeue.catalog import Entry
from framequeue.schema.errors import SetupError

_held_for_life: list[FileLock] = []


def load_pretrained(kind: Any, folder: Path, **options: Any) -> Any:
    transformers.logging.set_verbosity(logging.ERROR)  # Each part would list the others' weights as unused.
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    options = {"dtype": torch.float32, "use_safetensors": True} | options
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **options)
    if missing := sorted(loading["missing_keys"]):
        raise SetupError(f"the checkpoint in {folder} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def is_quantized(entry: Entry) -> bool:
    return entry.precision in ("8bit", "4bit")


def is_plain(entry: Entry) -> bool:
    """Whether the decoder is ordinary torch modules on one device, which the backend may rework."""
    return not is_quantized(entry) and "device_gb" not in entry.options


def require(entry: Entry, extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(f"{entry.name} needs {' and '.join(missing)}; install framequeue[{extra}]")


def check_extras(entry: Entry) -> None:
    """That `load_decoder` has what it needs. On Neuron a decoder does not go through it."""
    if not is_plain(entry) and not entry.device.startswith("neuron"):
        require(entry, "quantized", *("accelerate", "bitsandbytes")[: 1 + is_quantized(entry)])


def load_decoder(kind: Any, folder: Path, entry: Entry, backend: Backend, *, keep: list[str], **options: Any) -> Any:
    """On the backend's device, as the entry asks. The modules named in `keep` are not quantised."""
    backend.report("reading the weights")
    options["dtype"] = torch.float32 if backend.device == "cpu" or entry.precision == "exact" else "auto"
    if is_plain(entry):
        return load_pretrained(kind, folder, **options).to(backend.device)
    if backend.device == "cpu" and is_quantized(entry) and "device_gb" in entry.options:
        raise SetupError(f"{entry.name}: accelerate offloads {entry.precision} weights only from a GPU; drop device_gb")
    if backend.device != "cpu" and entry.precision != "exact":
        options["dtype"] = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    options["device_map"] = {"": backend.device}
    if (gigabytes := entry.options.get("device_gb")) is not None:
        device = "cpu" if backend.device == "cpu" else torch.device(backend.device).index or 0
        memory = {"cpu": free_memory() // 2, device: int(gigabytes * 1e9)}
        options.update(device_map="auto", max_memory=memory, offload_folder=_offload_folder(backend.cache))
    if is_quantized(entry):
        options["quantization_config"] = transformers.BitsAndBytesConfig(  # type: ignore[no-untyped-call]
            load_in_8bit=entry.precision == "8bit",
            load_in_4bit=entry.precision == "4bit",
            llm_int8_skip_modules=["lm_head", *keep],
            llm_int8_enable_fp32_cpu_offload=gigabytes is not None,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
        )
    model = load_pretrained(kind, folder, **options)
    if entry.precision == "4bit":
        _keep_odd_layers_off_the_bf16_kernel(model)
    return model


def _keep_odd_layers_off_the_bf16_kernel(model: torch.nn.Module) -> None:
    """On a CPU with bf16, bitsandbytes gives every 4-bit layer to a kernel that takes only whole tiles of 32 outputs
    by 64 inputs. The other layers take its general path, as on any other CPU, and stay in 4 bits."""
    from bitsandbytes.nn.modules import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit) and (layer.out_features % 32 or layer.in_features % 64):
            layer.support_avx512bf16_for_cpu = False


def _offload_folder(cache: Path) -> Path:
    """One that no living worker uses. The next to start takes it over, so a killed worker leaves no more behind."""
    for number in itertools.count():
        (folder := cache / "offloaded" / str(number)).mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            (lock := FileLock(folder / "lock")).acquire(blocking=False)
            _held_for_life.append(lock)
            break
    return folder
