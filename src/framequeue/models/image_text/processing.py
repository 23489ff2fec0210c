"""Prompts through a checkpoint's own processor, with a bound on the tiles that it cuts a picture into."""

import math
from typing import Any

import torch
from transformers.video_utils import VideoMetadata

from framequeue.models.generation.prompt import Prompt
from framequeue.models.interface import Frames

DESCRIBE = {"image": "Describe this image.", "video": "Describe this video."}
USUAL_SIDE = 512  # Of a tile, for a processor that takes any size.
TICKS_A_SECOND = 1000


def _tiles_along(width: int, height: int, most: int) -> int:
    """The most tiles along the longer edge whose grid, with one more tile for the whole picture, stays in bounds."""
    long, short = max(width, height), min(width, height)
    return max((n for n in range(2, 7) if n * math.ceil(n * short / long) + 1 <= most), default=1)


def _metadata(video: Frames) -> VideoMetadata:
    """Times count from the start of the part shown. Ready-cut frames are taken to be a second apart."""
    start, end = video.span or (0, len(video.pixels))
    times = video.times or range(len(video.pixels))
    return VideoMetadata(
        total_num_frames=max(1, round((end - start) * TICKS_A_SECOND)),
        fps=TICKS_A_SECOND,
        duration=end - start,
        frames_indices=[max(0, round((time - start) * TICKS_A_SECOND)) for time in times],
    )


class Processing:
    def __init__(self, processor: Any, config: Any, *, tiled: bool, exact: bool) -> None:
        self._processor = processor
        self._config = config
        self._tiled = tiled
        self._exact = exact
        pictures = processor.image_processor
        size = dict(pictures.max_image_size if tiled else pictures.size)
        self._by_area = (size.get("longest_edge") or 0) > 2**14  # Qwen-VL's kind: its edges are counts of pixels.
        self.side: int = USUAL_SIDE if self._by_area else max(x for x in size.values() if x)
        self._takes_videos = getattr(processor, "video_processor", None) is not None

    def _bound(self, width: int, height: int, tiles: int) -> dict[str, Any]:
        pictures = self._processor.image_processor
        if self._tiled:
            if (along := _tiles_along(width, height, tiles)) > 1:
                return {"do_image_splitting": True, "size": {"longest_edge": along * self.side}}
            # It would first enlarge the picture to four tiles across, only to squash it into one.
            return {"do_image_splitting": False, "do_resize": self._exact}
        if self._by_area:
            return {"size": {"shortest_edge": pictures.size["shortest_edge"], "longest_edge": tiles * self.side**2}}
        if hasattr(pictures, "max_patches"):  # InternVL's kind, which adds a thumbnail to two or more.
            return {"max_patches": max(1, tiles - 1)}
        return {}

    def prompt(self, media: list[Frames], text: str | None, max_tiles: int) -> Prompt:
        first = media[0]
        text = DESCRIBE[first.kind] if text is None else text
        clips = [torch.tensor(given.pixels).permute(0, 3, 1, 2) for given in media]
        options: dict[str, Any] = {"input_data_format": "channels_first"}
        if self._tiled:
            options.update(do_rescale=False, do_normalize=False, do_pad=False)  # The tower takes bytes.
        if first.kind == "video" and self._takes_videos:
            content = [{"type": "video"}]
            options.update(do_sample_frames=False, video_metadata=[_metadata(first)])
            shown: dict[str, Any] = {"videos": [clips], "videos_kwargs": options}
        else:
            pictures = [picture for clip in clips for picture in clip]
            content = [{"type": "image"} for _ in pictures]
            height, width = min((picture.shape[1:] for picture in pictures), key=lambda x: max(x) / min(x))
            options.update(self._bound(width, height, max_tiles if first.kind == "image" else 1))
            shown = {"images": [pictures], "images_kwargs": options}

        processor = self._processor
        if chat := processor.chat_template is not None:
            turn = {"role": "user", "content": [*content, {"type": "text", "text": text}]}
            text = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        else:
            text = processor.image_token * len(content) + text
        has_start = text.startswith(processor.tokenizer.bos_token or "\0")
        inputs = dict(processor(text=[text], add_special_tokens=not has_start, return_tensors="pt", **shown))
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        inputs.pop("labels", None)
        if not self._tiled:
            return Prompt(ids, text, chat, extras=inputs)
        slots = [at for at, token in enumerate(ids) if token == self._config.image_token_id]
        return Prompt(ids, text, chat, inputs["pixel_values"][0].permute(0, 2, 3, 1).numpy(), slots)
