"""Plain transformers, written apart from the product: the fp32 reference, and fp16 server loops to compare with."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, repeat
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from framequeue.backends.cpu.machine import cores

BATCH = 64


def decode(jpeg: bytes) -> Image.Image:
    return Image.open(io.BytesIO(jpeg)).convert("RGB")


class Plain:
    """Each loop runs for ever, and yields how many vectors it has just brought back to the host."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: str) -> None:
        self._device = device
        self._tower = transformers.SiglipVisionModel.from_pretrained(folder, dtype=dtype).to(device)
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder)

    def _pixels(self, pictures: list[Image.Image], device: str) -> torch.Tensor:
        return self._processor(pictures, return_tensors="pt", device=device)["pixel_values"].to(self._tower.dtype)

    @torch.inference_mode()
    def _see(self, pixels: torch.Tensor) -> np.ndarray:
        # The tower's activations inherit the layout of its input, and are slower in the processor's.
        pixels = pixels.to(self._device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        vectors = self._tower(pixels).pooler_output
        return torch.nn.functional.normalize(vectors.float()).cpu().numpy()

    def vectors(self, pictures: list[Image.Image]) -> np.ndarray:
        return self._see(self._pixels(pictures, "cpu"))

    def ready_tensors(self, jpegs: list[bytes]) -> Iterator[int]:
        pixels = self._pixels([decode(jpeg) for jpeg in _batch(jpegs)], self._device)
        return (len(self._see(batch)) for batch in repeat(pixels))

    def one_thread(self, jpegs: list[bytes]) -> Iterator[int]:
        while True:
            yield len(self._see(self._pixels([decode(jpeg) for jpeg in _batch(jpegs)], self._device)))

    def decoding_threads(self, jpegs: list[bytes]) -> Iterator[int]:
        with ThreadPoolExecutor(cores()) as pool:
            while True:
                yield len(self._see(self._pixels(list(pool.map(decode, _batch(jpegs))), self._device)))

    def data_loader(self, jpegs: list[bytes]) -> Iterator[int]:
        """An offline job rather than a server: processes prepare whole batches far ahead of the model."""
        loader = torch.utils.data.DataLoader(
            jpegs * 100_000,
            BATCH // 2,  # Or the batches prepared ahead would last for much of the timing.
            num_workers=max(1, cores() - 1),
            collate_fn=lambda batch: self._pixels([decode(jpeg) for jpeg in batch], "cpu"),
            pin_memory=True,
            multiprocessing_context="fork",
        )
        return (len(self._see(pixels)) for pixels in loader)


def _batch(jpegs: list[bytes]) -> list[bytes]:
    return list(islice(cycle(jpegs), BATCH))
