"""torchcodec and decord on given frames, in each of their documented settings. It runs in the peers' environment."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from torchcodec.decoders import VideoDecoder

# isort: split
import decord  # After torchcodec, which would otherwise meet decord's older FFmpeg.

CORES = len(os.sched_getaffinity(0))


def with_torchcodec(path, times, seek_mode, threads):
    decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=threads, dimension_order="NHWC")
    return list(decoder.get_frames_played_at([decoder.metadata.begin_stream_seconds + x for x in times]).data.numpy())


def with_decord(path, times, threads):
    reader = decord.VideoReader(path, num_threads=threads)
    starts = reader.get_frame_timestamp(range(len(reader)))[:, 0]
    return list(reader.get_batch(np.searchsorted(starts - starts[0], times) - 1).asnumpy())


def a_decoder_a_core(read, path, times):
    with ThreadPoolExecutor(CORES) as pool:
        parts = pool.map(lambda part: read(path, part.tolist(), threads=1), np.array_split(times, CORES))
        return [frame for part in parts for frame in part]


readers = {f"torchcodec, {mode}": partial(with_torchcodec, seek_mode=mode) for mode in ("exact", "approximate")}
readers["decord"] = with_decord
ways = {f"{name}, its own threads": partial(read, threads=0) for name, read in readers.items()}
ways |= {f"{name}, a decoder a core": partial(a_decoder_a_core, read) for name, read in readers.items()}

order, found = json.loads(sys.argv[1]), {}
for name, read in ways.items():
    found[name] = {"seconds": 0, "sketches": []}
    read(next(iter(order["videos"])), [0.001] * CORES)  # To warm up.
    for path, times in order["videos"].items():
        tries = []
        for _ in range(order["tries"]):
            began = time.perf_counter()
            frames = read(path, times)
            tries.append(time.perf_counter() - began)
        found[name]["seconds"] += min(tries)
        found[name]["sketches"] += [frame[:: order["step"], :: order["step"], 1].tolist() for frame in frames]
print(json.dumps(found))
