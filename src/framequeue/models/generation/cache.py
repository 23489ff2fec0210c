"""The keys and values of sequences that join and leave a batch one by one.

Rows are aligned on the right, as in a left-padded batch: every row writes its next token to the same column, so
transformers' own masks, sliding windows and relative positions all hold. Memory moves only when a row joins or leaves.
"""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

COLUMNS_STEP = 256
TIGHT_COLUMNS_STEP = 64  # For a step that is not replayed, and pays for each column that is not in use.


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class StepLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """One layer's view of the rows, for one step."""

    is_sliding = False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, column: torch.Tensor, fixed_shapes: bool) -> None:
        self.keys, self.values, self._column = keys, values, column
        self.is_initialized = True
        self.is_compileable = fixed_shapes  # Keeps transformers from reading the mask back from the device.

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        raise NotImplementedError

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        assert self.keys is not None and self.values is not None
        return self.keys.index_copy_(2, self._column, key_states), self.values.index_copy_(
            2, self._column, value_states
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._column[0]

    def get_max_length(self) -> int:
        assert self.keys is not None
        return self.keys.shape[2]


def tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class Rows:
    def __init__(self, *, fixed_shapes: bool, whole: bool) -> None:
        """With `whole`, steps see all the columns. With `fixed_shapes`, also few sizes of batch, to be replayed."""
        self._fixed_shapes, self._whole = fixed_shapes, whole or fixed_shapes
        self._columns_step = TIGHT_COLUMNS_STEP if whole else COLUMNS_STEP
        self.tensors: list[torch.Tensor] = []  # [rows, heads, columns, width]; a new list whenever memory moves.
        self._lengths: list[int] = []
        self._end = 0

    def add(self, tensors: list[torch.Tensor]) -> None:
        count, _, length, _ = tensors[0].shape
        first = len(self._lengths)
        if not self._lengths or length > self._end or first + count > len(self.tensors[0]):
            self._arrange(tensors, first + count, max([length, *self._lengths]))
        for ours, theirs in zip(self.tensors, tensors, strict=True):
            ours[first : first + count].zero_()  # A masked NaN of the row's last owner would still spread.
            ours[first : first + count, :, self._end - length : self._end] = theirs
        self._lengths += [length] * count

    def remove(self, row: int) -> None:
        """Removes a row, and moves the last one into its place."""
        length = self._lengths.pop()
        if row < len(self._lengths):
            self._lengths[row] = length
            for tensor in self.tensors:
                tensor[row] = tensor[len(self._lengths)]

    def copy(self, sources: list[int], targets: list[int], count: int) -> None:
        """Only the last so many columns: the rows are alike before those."""
        columns = slice(self._end - count, self._end)
        source, target = torch.tensor([sources, targets], device=self.tensors[0].device)
        for tensor in self.tensors:
            tensor[target, :, columns] = tensor[source, :, columns]

    def grow(self) -> None:
        """Adds a column to every row, for the next step to fill."""
        if self._end == self.tensors[0].shape[2]:
            self._arrange(self.tensors, len(self._lengths), max(self._lengths))
        self._end += 1
        self._lengths = [length + 1 for length in self._lengths]

    def _arrange(self, like: list[torch.Tensor], rows: int, end: int) -> None:
        """Makes room for so many rows, and lets them all end at the column `end`."""
        old, used, longest = self.tensors, len(self._lengths), max(self._lengths, default=0)
        step = self._columns_step
        rows, columns = _power_of_two(rows), -(-(end + step // 4) // step) * step
        if not (old and rows <= len(old[0]) and columns <= old[0].shape[2] <= 2 * columns):
            self.tensors = [x.new_zeros(rows, x.shape[1], columns, x.shape[3]) for x in like]
        for new, before in zip(self.tensors, old if used else [], strict=False):
            new[:used, :, end - longest : end] = before[:used, :, self._end - longest : self._end].clone()
        self._end = end

    def _window(self) -> slice:
        if self._whole:
            return slice(0, self.tensors[0].shape[2])
        return slice(self._end - max(self._lengths), self._end)

    def mask(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Which columns each row of a step may see, and the last of them. Rows that only pad see that one."""
        padding = _power_of_two(len(self._lengths)) - len(self._lengths) if self._fixed_shapes else 0
        window = self._window()
        age = self._end - torch.arange(window.start, window.stop)
        mask = (age > 0) & (age <= torch.tensor(self._lengths + [1] * padding)[:, None])
        return mask, torch.tensor([self._end - 1 - window.start])

    def cache(self, rows: int, column: torch.Tensor) -> Cache:
        window = self._window()
        views = [tensor[:rows, :, window] for tensor in self.tensors]
        pairs = zip(views[::2], views[1::2], strict=True)
        return Cache(layers=[StepLayer(keys, values, column, self._fixed_shapes) for keys, values in pairs])
