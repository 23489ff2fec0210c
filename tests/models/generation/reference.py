"""What plain fp32 transformers says, by its own processors and its own `generate`."""

from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata


class Said(NamedTuple):
    text: str
    tokens: list[int]
    logprobs: list[float]


class Reference:
    @torch.inference_mode()
    def generate(self, shown, prompt, **options):
        inputs = self.inputs(shown, prompt)
        output = self.model.generate(
            **inputs, **{"do_sample": False} | options, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, -len(output.logits) :].tolist()
        logprobs = [step[0].float().log_softmax(-1)[x].item() for step, x in zip(output.logits, tokens, strict=True)]
        raw = self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return Said(raw.strip(), tokens, logprobs)


class ImageText(Reference):
    def __init__(self, source, **options):
        self.processor = hf.AutoProcessor.from_pretrained(source)
        self.tokenizer = self.processor.tokenizer
        self.model = hf.AutoModelForImageTextToText.from_pretrained(source, **{"dtype": torch.float32} | options)
        one_tile = {"smolvlm": {"do_image_splitting": False}, "internvl": {"max_patches": 1}}
        self.picture_options = one_tile.get(self.model.config.model_type, {})

    def reply_tokens(self, result):
        """Of a job's caption. A caption is trimmed, and SmolVLM starts each reply with a space."""
        tokens = self.tokenizer(" " + result["text"], add_special_tokens=False).input_ids
        return tokens + [self.model.generation_config.eos_token_id] * (result["finish_reason"] == "stop")

    @torch.inference_mode()
    def agreement(self, shown, prompt, result):
        """For each token of a job's caption, whether this model would have chosen it next."""
        inputs, tokens = self.inputs(shown, prompt), torch.tensor([self.reply_tokens(result)])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], tokens[:, :-1]], 1)
        del inputs["attention_mask"]
        return (self.model(**inputs, logits_to_keep=tokens.shape[1]).logits.argmax(-1) == tokens)[0].tolist()

    def inputs(self, shown, prompt):
        if shown.kind == "video" and hasattr(self.processor, "video_processor"):
            content = [{"type": "video", "video": np.array(shown.pixels)}]
            seconds = shown.span[1] - shown.span[0]
            frames = [round(1000 * (time - shown.span[0])) for time in shown.times]
            metadata = VideoMetadata(round(1000 * seconds), fps=1000, duration=seconds, frames_indices=frames)
            options = {"do_sample_frames": False, "video_metadata": [metadata]}
        else:
            content = [{"type": "image", "image": Image.fromarray(pixels)} for pixels in shown.pixels]
            options = self.picture_options
        turn = {"role": "user", "content": [*content, {"type": "text", "text": prompt}]}
        return self.processor.apply_chat_template(
            [turn],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(options),
        ).to(self.model.device, self.model.dtype)


class Blip2(Reference):
    def __init__(self, folder):
        self.model = hf.Blip2ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.pictures = hf.AutoImageProcessor.from_pretrained(folder)
        self.model.config.image_token_index = 0  # The padding token stands in for the one that it lacks.

    def inputs(self, shown, prompt):
        ids = [0] * self.model.config.num_query_tokens * len(shown.pixels) + self.tokenizer(prompt).input_ids
        pixels = self.pictures([Image.fromarray(x) for x in shown.pixels], return_tensors="pt").pixel_values
        return {"pixel_values": pixels, "input_ids": torch.tensor([ids])}


class QFormerVideo(Reference):
    """Every frame through the towers seven times, as the server that it comes from does."""

    def __init__(self, folder):
        self.model = hf.MistralForCausalLM.from_pretrained(folder)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        self.vision = hf.Blip2VisionModel.from_pretrained(folder / "vision")
        self.vision.post_layernorm = torch.nn.Identity()
        self.qformer = hf.Blip2QFormerModel.from_pretrained(folder / "qformer")
        self.small = {file.stem: torch.load(file) for file in (folder / "inf2_weights").iterdir()}
        self.model.get_input_embeddings().load_state_dict(self.small["embed_tokens"])

    def inputs(self, shown, prompt):
        small, last = self.small, len(shown.pixels) - 1
        frames = [Image.fromarray(shown.pixels[index * last // 9]) for index in range(10) for _ in range(7)]
        pixels = hf.BlipImageProcessor(size={"height": 32, "width": 32})(frames, return_tensors="pt").pixel_values
        features = self.vision(pixels).last_hidden_state
        features = torch.nn.functional.layer_norm(features, [64], **small["ln_state_dict"], eps=1e-6)
        queries = small["query_tokens"]["query_tokens"].expand(70, -1, -1)
        answers = self.qformer(queries, encoder_hidden_states=features).last_hidden_state.view(10, -1, 64)
        video = torch.nn.functional.linear(
            answers + small["frame_position_encoding"]["weight"][:, None], **small["projector"]
        )
        before, after = (
            self.tokenizer(text, add_special_tokens=False).input_ids
            for text in ("<s>[INST] <vi_start>", f"<vi_end>\n{prompt} [/INST]")
        )
        table = small["embed_tokens"]["weight"]
        return {
            "inputs_embeds": torch.cat([table[before], video.flatten(0, 1), table[after]])[None],
            "input_ids": torch.tensor([before + [0] * 280 + after]),
            "attention_mask": torch.ones(1, len(before) + 280 + len(after), dtype=torch.long),
        }
