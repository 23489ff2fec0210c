"""A worker without its queue: the real decoder processes and model process, fed as the pipeline feeds them."""

import queue
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice
from typing import BinaryIO

import orjson

from framequeue.backends.cpu.machine import cores
from framequeue.catalog import Entry
from framequeue.models.matching import EmbedParams
from framequeue.sandbox.child import Child, shared_memory
from framequeue.sandbox.decoder_pool import DecoderPool
from framequeue.sandbox.messages import DecodeOptions, FrameBlock
from framequeue.schema.media import FrameChoice
from framequeue.settings import Settings
from framequeue.workers import MODEL_PROCESS
from framequeue.workers.messages import LoadedModel, Work


class QueuelessWorker:
    def __init__(self, entry: Entry, settings: Settings) -> None:
        self._batch_size = entry.batch_size
        self._model = Child(MODEL_PROCESS)
        self._decoders = DecoderPool(cores() + 1)
        self.loaded: LoadedModel = self._model.call("load", entry, settings, silence=None)
        self._options = DecodeOptions(
            size=self.loaded.size,
            keeps_shape=False,
            zoom=1,
            resample=self.loaded.resample,
            exact=entry.precision == "exact",
            accepts=("image",),
            animate=False,
            choice=FrameChoice(frames=1),
            done=frozenset(),
        )

    def close(self) -> None:
        self._model.close()

    def _decode(self, jpeg: bytes) -> BinaryIO:
        pixels = shared_memory()
        with shared_memory() as file, self._decoders.borrow(live=False) as decoder:
            file.write(jpeg)
            file.flush()
            decoder.call("read", self._options, files=[file, pixels], silence=60)
        return pixels

    def _embed(self, pixels: list[BinaryIO]) -> list[bytes]:
        batch = {
            key: Work("embed", EmbedParams(), [FrameBlock("image", 1, self.loaded.size)]) for key in range(len(pixels))
        }
        by_key = self._model.call("run", [], batch, files=pixels, silence=60)
        answers = [by_key[key] for key in batch]
        for memory, answer in zip(pixels, answers, strict=True):
            memory.close()
            if isinstance(answer, Exception):
                raise answer
        return answers

    def vectors(self, jpegs: list[bytes]) -> list[list[float]]:
        return [orjson.loads(answer)["embeddings"][0] for answer in self._embed([self._decode(x) for x in jpegs])]

    def serve(self, jpegs: list[bytes]) -> Iterator[int]:
        """Holds two batches' worth of one-picture jobs, and runs whatever is ready when the model comes free."""
        ready: queue.SimpleQueue[Future[BinaryIO]] = queue.SimpleQueue()
        waiting, room = cycle(jpegs), 2 * self._batch_size
        with ThreadPoolExecutor(cores() + 1) as readers, ThreadPoolExecutor(1) as claimer:

            def claim(count: int) -> None:
                for jpeg in islice(waiting, count):
                    readers.submit(self._decode, jpeg).add_done_callback(ready.put)

            while True:
                claimer.submit(claim, room)
                batch = [ready.get()]
                batch += [ready.get() for _ in range(min(ready.qsize(), self._batch_size - 1))]
                yield (room := len(self._embed([decoded.result() for decoded in batch])))
