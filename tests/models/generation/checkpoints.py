"""Small checkpoints in each family's real layout. Every weight is random: default ones would hide a mix-up."""

import json

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from framequeue.models.samples import SAMPLE_TEXTS

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = TEXT | {"num_key_value_heads": 2, "max_position_embeddings": 1024}
VISION = TEXT | {"image_size": 32, "patch_size": 8}
QFORMER = TEXT | {"encoder_hidden_size": 64}
ENDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def scrambled(module, seed=0):
    torch.manual_seed(seed)
    for name, weight in module.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data = torch.randn_like(weight) * (0.2 if weight.ndim != 2 else 1.5 / weight.shape[1] ** 0.5) + is_gain
    return module.eval()


def tokenizer(*markers, **named):
    """Byte-level, with a few merges, and a start token as Llama and OPT have."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", *markers, *named.values()]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*SAMPLE_TEXTS, *["a photo of a dog"] * 9], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named or list(markers), **ends)


def chat(start, image, video=""):
    parts = f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part.type) or part.text }}}}"
    return start + "USER: {% for part in messages[0].content %}" + parts + "{% endfor %} ASSISTANT:"


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def llava(folder):
    words = tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(vocab_size=len(words), **GROUPED, **ENDS),
        image_token_index=words.image_token_id,
    )
    pictures = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = hf.LlavaProcessor(pictures, words, chat_template=chat("", "<image>"), **options)
    model = scrambled(hf.LlavaForConditionalGeneration(config))
    model.generation_config.repetition_penalty = 1.2
    save(folder, model, processor)


def gemma3(folder):
    """Sliding windows, and attention in both directions within a picture."""
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    layers = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
    config = hf.Gemma3Config(
        text_config=hf.Gemma3TextConfig(vocab_size=len(words), **GROUPED, **ENDS, **layers),
        vision_config=hf.SiglipVisionConfig(**VISION),
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    pictures = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(pictures, words, chat_template=chat("<s>", "<boi>"), image_seq_length=4)
    save(folder, scrambled(hf.Gemma3ForConditionalGeneration(config)), processor)


def internvl(folder):
    """Cuts pictures into tiles by a rule of its own."""
    words = tokenizer(start_image_token="<img>", end_image_token="</img>", context_image_token="<c>", video_token="<v>")
    config = hf.InternVLConfig(
        vision_config=hf.InternVLVisionConfig(**VISION),
        text_config=hf.Qwen2Config(vocab_size=len(words), **GROUPED, **ENDS),
        image_token_id=words.context_image_token_id,
        tie_word_embeddings=False,
    )
    size = {"size": {"height": 32, "width": 32}}
    pictures, videos = hf.GotOcr2ImageProcessor(**size), hf.InternVLVideoProcessor(**size)
    processor = hf.InternVLProcessor(pictures, words, videos, image_seq_length=4, chat_template=chat("", "<c>", "<v>"))
    save(folder, scrambled(hf.InternVLForConditionalGeneration(config)), processor)


def _qwen(folder, kind, config_kind, processor_kind, video_kind, text, vision, patch):
    words = tokenizer("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": number for number, name in enumerate(names, 3)}
    config = config_kind(text_config=GROUPED | ENDS | text | {"vocab_size": len(words)}, vision_config=vision, **ids)
    template = chat("", *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")))
    sizes = {"size": {"shortest_edge": 56 * 56, "longest_edge": 512 * 512}, "patch_size": patch}
    processor = processor_kind(hf.Qwen2VLImageProcessor(**sizes), words, video_kind(**sizes), chat_template=template)
    save(folder, scrambled(kind(config)), processor)


def qwen2_vl(folder):
    """Pictures of any size, and positions in three dimensions."""
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2}
    kinds = (hf.Qwen2VLForConditionalGeneration, hf.Qwen2VLConfig, hf.Qwen2VLProcessor, hf.Qwen2VLVideoProcessor)
    _qwen(folder, *kinds, text, vision, patch=14)


def qwen3_5(folder):
    """A layer of linear attention, whose state is no keys and values."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    heads = {f"linear_{part}_head_dim": 16 for part in ("key", "value")} | {"head_dim": 16}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text = heads | {"rope_parameters": rope, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64, "num_heads": 2}
    kinds = (hf.Qwen3_5ForConditionalGeneration, hf.Qwen3_5Config, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor)
    _qwen(folder, *kinds, text, vision, patch=16)


def _blip2(folder, words, language_model, text_config):
    config = hf.Blip2Config(vision_config=VISION, qformer_config=QFORMER, text_config=text_config, num_query_tokens=4)
    model = scrambled(hf.Blip2ForConditionalGeneration(config))
    if language_model:
        model.language_model = language_model
        # As large as the words' own embeddings, or the picture would hardly count.
        model.language_projection.weight.data *= language_model.get_input_embeddings().weight.std()
    # As in the first published checkpoints, nothing names a placeholder for the picture.
    save(folder, model, words, hf.BlipImageProcessor(size={"height": 32, "width": 32}))
    assert json.loads((folder / "config.json").read_text()).get("image_token_index") is None


def blip2_random_t5(folder, layers=2):
    """For a host that cannot download flan-t5-small."""
    words, sizes = tokenizer(), {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": layers, "num_heads": 4}
    config = hf.T5Config(vocab_size=len(words), decoder_start_token_id=0, n_positions=512, **sizes, **ENDS)
    _blip2(folder, words, None, config)


def blip2_t5(folder):
    flan = hf.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    _blip2(folder, hf.AutoTokenizer.from_pretrained("google/flan-t5-small"), flan, flan.config)


def blip2_opt(folder, layers=2):
    words = tokenizer()
    sizes = {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": layers, "num_attention_heads": 4}
    _blip2(folder, words, None, hf.OPTConfig(vocab_size=len(words), max_position_embeddings=128, **sizes, **ENDS))


def qformer_video(folder):
    words = tokenizer("<vi_start>", "<vi_end>")
    mistral = scrambled(hf.MistralForCausalLM(hf.MistralConfig(vocab_size=len(words), **GROUPED, **ENDS)))
    save(folder, mistral, words)
    scrambled(hf.Blip2VisionModel(hf.Blip2VisionConfig(**VISION)), 1).save_pretrained(folder / "vision")
    scrambled(hf.Blip2QFormerModel(hf.Blip2QFormerConfig(**QFORMER)), 2).save_pretrained(folder / "qformer")
    small = {
        "ln_state_dict": scrambled(torch.nn.LayerNorm(64), 3).state_dict(),
        "projector": scrambled(torch.nn.Linear(64, 64), 4).state_dict(),
        "query_tokens": {"query_tokens": torch.randn(1, 4, 64)},
        "frame_position_encoding": {"weight": torch.randn(10, 64)},
        "embed_tokens": {"weight": torch.randn(len(words), 64)},
    }
    (folder / "inf2_weights").mkdir()
    for name, weights in small.items():
        torch.save(weights, folder / "inf2_weights" / f"{name}.pth")


IMAGE_TEXT = "framequeue.models.image_text:ImageText"
BLIP2 = "framequeue.models.blip2:Blip2"
CLASSES = {
    llava: IMAGE_TEXT,
    gemma3: IMAGE_TEXT,
    internvl: IMAGE_TEXT,
    qwen2_vl: IMAGE_TEXT,
    qwen3_5: IMAGE_TEXT,
    blip2_t5: BLIP2,
    blip2_opt: BLIP2,
    qformer_video: "framequeue.models.blip2:QFormerVideo",
}
