"""From a family's parts to a scheduler, whose decoder is a compiled graph where it can be, and else stays in torch."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from framequeue.backends.base import Backend, StepGraph, Workload
from framequeue.models.generation.cache import tensors_of
from framequeue.models.generation.graph_model import GraphModel, GraphNotes
from framequeue.models.generation.language_model import LanguageModel, TorchModel, language_model_for
from framequeue.models.generation.probing import Family, Probes, sample_prompts
from framequeue.models.generation.scheduler import Scheduler
from framequeue.models.generation.slots import Compiled, SlotModel
from framequeue.models.loading import is_plain, is_quantized

if TYPE_CHECKING:
    from framequeue.models.generation.captioner import Parts

CACHE_SHARE_OF_FREE_MEMORY = 0.25


class Decoders:
    """The forms of one decoder. Its weights are loaded only if one of them needs torch."""

    def __init__(self, family: Family, parts: "Parts", context: int, backend: Backend) -> None:
        self._parts, self._backend = parts, backend
        self.probes = Probes(family, context)
        self.reads_in_torch = parts.has_encoder or bool(sample_prompts(family, 1)[0].extras)
        self.notes = ""

    @cached_property
    def loaded(self) -> TorchModel | SlotModel:
        model = self._parts.load()
        decoder = SlotModel(model) if isinstance(model, Compiled) else language_model_for(model, self._backend.device)
        self._backend.report("checking that pictures reach the decoder")
        self.probes.check(decoder)
        return decoder

    @property
    def in_torch(self) -> TorchModel:
        assert isinstance(self.loaded, TorchModel)
        return self.loaded

    def on(self, graph: StepGraph) -> GraphModel:
        reader = self.in_torch if self.reads_in_torch else None
        return GraphModel(graph, GraphNotes.model_validate_json(self.notes), reader)

    def trace(self) -> torch.export.ExportedProgram:
        from framequeue.models.generation.tracing import trace_step

        program = trace_step(self.in_torch, read := self.probes.read_one(self.in_torch))
        self.notes = GraphNotes.of(self.in_torch, read).model_dump_json()
        return program

    def workload(self, graph: StepGraph | None) -> Workload:
        return self.probes.workload(self.on(graph) if graph else self.loaded)


def _fastest(decoders: Decoders, key: str, backend: Backend) -> LanguageModel:
    graph = backend.compile_step("decoder", decoders, key=key)
    decoder = decoders.on(graph) if graph else decoders.loaded
    if isinstance(decoder, TorchModel) or (graph and decoders.reads_in_torch):
        name, workload = "prompt reader" if graph else "decoder", decoders.probes.workload(decoder)
        backend.adapt(name, decoders.in_torch.model, workload, key=key)
    return decoder


def _cache_tokens(decoder: LanguageModel, probes: Probes, backend: Backend) -> int:
    if not decoder.shares_steps:
        return 2**31
    if isinstance(decoder, GraphModel):
        cache = decoder.blank_cache(1)
    else:
        cache = tensors_of(decoder.parts(probes.read_one(decoder).cache)[0])
    size = sum(tensor[0, :, 0].nbytes for tensor in cache)
    return int(CACHE_SHARE_OF_FREE_MEMORY * backend.free_memory() / size)


def start_scheduler(family: Family, parts: "Parts", context: int, key: str, backend: Backend) -> Scheduler:
    entry, decoders = family.entry, Decoders(family, parts, context, backend)
    decoder: LanguageModel
    if is_plain(entry):
        decoder = _fastest(decoders, key, backend)
    elif isinstance(decoder := decoders.loaded, TorchModel):
        backend.precisions["decoder"] = f"bitsandbytes-{entry.precision}" if is_quantized(entry) else "offloaded"
    replay = backend.replay if backend.replays and is_plain(entry) else None
    cache_tokens = _cache_tokens(decoder, decoders.probes, backend)
    return Scheduler(decoder, family.prompt_tokenizer, family.see, backend, replay, cache_tokens)
