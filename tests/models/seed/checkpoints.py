"""SEED-LLaMA's three checkpoints, small and with every weight random, in their published layouts."""

import io
import json

import diffusers
import sentencepiece
import torch
import transformers as hf
from tokenizers import pre_tokenizers

from framequeue.models.samples import SAMPLE_TEXTS
from tests.models.generation.checkpoints import ENDS, GROUPED, scrambled

SEED = "framequeue.models.seed:SeedLlama"
WORDS, CODES = 400, 8192
START, END = WORDS + CODES, WORDS + CODES + 1
SIZES = {
    "image_size": 28,
    **{f"{part}_{size}": x for part in ("vision", "qformer", "decoder") for size, x in (("width", 24), ("heads", 2))},
    **{
        f"{part}_{size}": x
        for part in ("vision", "qformer", "decoder")
        for size, x in (("mlp_width", 40), ("layers", 2))
    },
    "code_width": 8,
    "image_down_widths": [12, 8, 4],
    "image_embed_width": 16,
}


def quantizer_weights():
    """Written out from the published names and shapes, not from the modules that load them."""
    shapes = {"query_tokens": (1, 32, 24), "pos_embed_image": (1, 32, 24), "quantize.embedding.weight": (CODES, 8)}
    shapes |= {"visual_encoder.cls_token": (1, 1, 24), "visual_encoder.pos_embed": (1, 5, 24)}
    shapes |= {"image_down.0.weight": (12, 24), "image_down.2.weight": (8, 12), "image_down.4.weight": (4, 8)}
    layers = {"visual_encoder.patch_embed.proj": (24, 3, 14, 14), "distill_image_proj": (16, 128)}
    layers |= {"encode_task_layer.0": (24, 24), "encode_task_layer.2": (8, 24), "ln_vision": (24,)}
    layers |= {
        "decode_task_layer.0": (8, 8),
        "decode_task_layer.2": (24, 8),
        "Qformer.bert.embeddings.LayerNorm": (24,),
    }
    block = {"norm1": (24,), "norm2": (24,), "attn.proj": (24, 24), "mlp.fc1": (40, 24), "mlp.fc2": (24, 40)}
    for number in range(3):  # As published, the ViT has a block more than is used.
        vit = f"visual_encoder.blocks.{number}"
        layers |= {f"{vit}.{name}": shape for name, shape in block.items()}
        shapes |= {f"{vit}.attn.qkv.weight": (72, 24), f"{vit}.attn.q_bias": (24,), f"{vit}.attn.v_bias": (24,)}
    for number in range(2):
        layers |= {f"blocks_image.{number}.{name}": shape for name, shape in (block | {"attn.qkv": (72, 24)}).items()}
        own = {"intermediate_query.dense": (40, 24), "output_query.dense": (24, 40), "output_query.LayerNorm": (24,)}
        for kind in ("attention", "crossattention")[: 2 - number]:
            own |= {f"{kind}.{name}": (24, 24) for name in ("self.query", "self.key", "self.value", "output.dense")}
            own[f"{kind}.output.LayerNorm"] = (24,)
        layers |= {f"Qformer.bert.encoder.layer.{number}.{name}": shape for name, shape in own.items()}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    for name, weight in weights.items():
        if weight.ndim == 1:
            weight.mul_(0.2).add_(name.endswith("weight"))
        elif name.endswith("weight") and not name.startswith("quantize"):
            weight /= weight[0].numel() ** 0.5
    return {name: weight.half() for name, weight in weights.items()}


def tokenizer(folder):
    """A SentencePiece model with Llama's settings, the added tokens, and the quantizer with its ViT apart."""
    folder.mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*SAMPLE_TEXTS, "USER: ASSISTANT:"]),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=WORDS,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = [*(f"<img_{code:05d}>" for code in range(CODES)), "<img>", "</img>"]
    (folder / "added_tokens.json").write_text(json.dumps({name: id for id, name in enumerate(added, WORDS)}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    weights, vit = quantizer_weights(), "visual_encoder."
    torch.save({name: x for name, x in weights.items() if not name.startswith(vit)}, folder / "seed_quantizer.pt")
    torch.save({name.removeprefix(vit): x for name, x in weights.items() if vit in name}, folder / "eva_vit_g.pth")


def llama(folder, eagerness=1.6, **sizes):
    """In a pickled shard. `eagerness` is to end and to start a picture: by default, enough for a test to see."""
    model = scrambled(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=END + 1, **GROUPED | ENDS | sizes)))
    model.lm_head.weight.data[3:259] *= 0.5  # Lone bytes are no text.
    model.lm_head.weight.data[[START, ENDS["eos_token_id"]]] *= eagerness
    model.config.save_pretrained(folder)
    torch.save(weights := model.state_dict(), folder / (shard := "pytorch_model-00001-of-00001.bin"))
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, shard)}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def unclip(folder):
    blocks = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=(2, 4),
        class_embed_type="projection",
        projection_class_embeddings_input_dim=2 * SIZES["image_embed_width"],
        cross_attention_dim=24,
        use_linear_projection=True,
        **blocks,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
    )
    for convolution in (x for part in (unet, vae) for x in scrambled(part).modules() if isinstance(x, torch.nn.Conv2d)):
        convolution.weight.data *= 3 / convolution.weight[0].numel() ** 0.5
    clip = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = ["<|startoftext|>", "<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    text = hf.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **clip)
    vision = hf.CLIPVisionConfig(projection_dim=SIZES["image_embed_width"], image_size=32, patch_size=16, **clip)
    normalizer = diffusers.StableUnCLIPImageNormalizer(SIZES["image_embed_width"])
    normalizer.mean.data, normalizer.std.data = torch.randn_like(normalizer.mean), 0.5 + torch.rand_like(normalizer.std)
    diffusers.StableUnCLIPImg2ImgPipeline(
        feature_extractor=hf.CLIPImageProcessor(),
        image_encoder=scrambled(hf.CLIPVisionModelWithProjection(vision)),
        image_normalizer=normalizer,
        image_noising_scheduler=diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2"),
        tokenizer=hf.CLIPTokenizer(vocab={word: id for id, word in enumerate(words)}, merges=[], model_max_length=77),
        text_encoder=scrambled(hf.CLIPTextModel(text)),
        unet=unet,
        scheduler=diffusers.PNDMScheduler(prediction_type="v_prediction", skip_prk_steps=True, steps_offset=1),
        vae=vae,
    ).save_pretrained(folder)
    # The name under which diffusers saved it in 2023.
    old = {"image_normalizer": ["stable_diffusion", "StableUnCLIPImageNormalizer"]}
    (index := folder / "model_index.json").write_text(json.dumps(json.loads(index.read_text()) | old))


def seed_llama(folder, **for_llama):
    tokenizer(folder / "tokenizer")
    llama(folder / "llama", **for_llama)
    unclip(folder / "unclip")


def options(folder, **changes):
    return {"tokenizer": str(folder / "tokenizer"), "unclip": str(folder / "unclip"), "sizes": SIZES} | changes


def catalog_table(name, folder, precision="exact", steps=2):
    """For a catalog file in `folder`, from which the options' paths start."""
    sizes = "".join(f"{size} = {value}\n" for size, value in SIZES.items())
    return (
        f'[models.{name}]\nclass = "{SEED}"\nsource = "{folder / "llama"}"\nprecision = "{precision}"\n'
        f'default_for = ["generate", "tokenize", "detokenize"]\nbatch_size = 16\nmemory_gb = 0\n'
        f'[models.{name}.options]\ntokenizer = "./tokenizer"\nunclip = "unclip"\nsteps = {steps}\n'
        f"[models.{name}.options.sizes]\n{sizes}"
    )
