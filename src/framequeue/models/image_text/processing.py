"""Prompts through a checkpoint's own processor, with a bound on the tiles that it cuts a picture into."""

import math
from typing import Any

import jinja2
import torch
from transformers.video_utils import VideoMetadata

from framequeue.models.generation.chat import Message
from framequeue.models.generation.prompt import Prompt
from framequeue.models.interface import Frames
from framequeue.schema.errors import JobError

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
        self.has_chat = processor.chat_template is not None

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

    def _shown(self, media: list[Frames], max_tiles: int) -> tuple[list[list[dict[str, str]]], dict[str, Any]]:
        """What stands for each input in a message, and the processor's arguments."""
        if not media:
            return [], {}
        first = media[0]
        clips = [torch.tensor(given.pixels).permute(0, 3, 1, 2) for given in media]
        options: dict[str, Any] = {"input_data_format": "channels_first"}
        if self._tiled:
            options.update(do_rescale=False, do_normalize=False, do_pad=False)  # The tower takes bytes.
        if first.kind == "video" and self._takes_videos:
            options.update(do_sample_frames=False, video_metadata=[_metadata(first)])
            return [[{"type": "video"}]], {"videos": [clips], "videos_kwargs": options}
        pictures = [picture for clip in clips for picture in clip]
        height, width = min((picture.shape[1:] for picture in pictures), key=lambda x: max(x) / min(x))
        options.update(self._bound(width, height, max_tiles if first.kind == "image" else 1))
        places = [[{"type": "image"} for _ in clip] for clip in clips]
        return places, {"images": [pictures], "images_kwargs": options}

    def _text(self, messages: list[Message], places: list[list[dict[str, str]]]) -> str:
        turns: list[dict[str, Any]] = []
        for message in messages:
            parts = ([{"type": "text", "text": x}] if isinstance(x, str) else places[x] for x in message.content)
            turns.append({"role": message.role, "content": [piece for part in parts for piece in part]})
        if not self.has_chat:
            return "".join(x.get("text", self._processor.image_token) for x in turns[0]["content"])
        try:
            return str(self._processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
        except jinja2.TemplateError as error:
            raise JobError("invalid_params", f"the model's chat template refuses these messages: {error}") from error

    def prompt(self, media: list[Frames], messages: list[Message], max_tiles: int) -> Prompt:
        places, shown = self._shown(media, max_tiles)
        processor, chat, text = self._processor, self.has_chat, self._text(messages, places)
        has_start = text.startswith(processor.tokenizer.bos_token or "\0")
        inputs = dict(processor(text=[text], add_special_tokens=not has_start, return_tensors="pt", **shown))
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        inputs.pop("labels", None)
        if not media:
            return Prompt(ids, text, chat)
        if not self._tiled:
            return Prompt(ids, text, chat, extras=inputs)
        slots = [at for at, token in enumerate(ids) if token == self._config.image_token_id]
        return Prompt(ids, text, chat, inputs["pixel_values"][0].permute(0, 2, 3, 1).numpy(), slots)
