"""Tells whether two modules would compile to the same graph, at the cost of one pass."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from framequeue.backends.base import Array


class _Recorder(TorchDispatchMode):
    """Digests each operation with its arguments. A tensor that no operation made is a constant of the graph."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256()
        self._names = WeakIdKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports dynamo, which takes seconds.

    def __torch_dispatch__(
        self, operation: Callable[..., Any], types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        self.note(str(operation), arguments, options)
        results = operation(*arguments, **(options or {}))
        self.name(results)
        return results

    def note(self, *values: object) -> None:
        self.digest.update(repr(tree_map(self._describe, values)).encode())

    def name(self, values: object) -> None:
        """After their place in the record, so that what they hold, which varies with the processor, plays no part."""
        for index, value in enumerate(tree_leaves(values)):
            if isinstance(value, torch.Tensor):
                self._names[value] = (self.digest.hexdigest(), index)

    def _describe(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return type(value) if isinstance(value, torch.Generator | torch.ScriptObject) else value
        if value not in self._names:
            plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
            content = plain.flatten().contiguous().view(torch.uint8).numpy()
            self._names[value] = (value.dtype, *value.shape, hashlib.sha256(content.data).hexdigest())
        return self._names[value]


def graph_digest(module: torch.nn.Module, *batches: Array) -> str:
    """Of the operations that the module applies to these batches, with every weight and constant that they take.

    It changes with an edit to anything that a compiler would freeze, in whatever file, whether or not these rows'
    answers do.
    """
    recorder = _Recorder()
    for batch in batches:
        recorder.note(batch.shape, str(batch.dtype))
        recorder.name(rows := torch.tensor(batch))
        with torch.no_grad(), recorder:
            answer = module(rows)
        recorder.note(answer)
    return recorder.digest.hexdigest()
