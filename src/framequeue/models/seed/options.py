"""What a SEED entry may set in the catalog."""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from framequeue.models.generation.captioner import Options
from framequeue.models.seed.params import CODEBOOK_SIZE


class Sizes(BaseModel):
    """Of the picture tokenizer, whose checkpoint has no configuration. The defaults are the published one's."""

    model_config = ConfigDict(extra="forbid")

    image_size: PositiveInt = 224
    patch_size: PositiveInt = 14
    vision_width: PositiveInt = 1408
    vision_layers: PositiveInt = 39
    vision_heads: PositiveInt = 16
    vision_mlp_width: PositiveInt = 6144
    qformer_width: PositiveInt = 768
    qformer_layers: PositiveInt = 12
    qformer_heads: PositiveInt = 12
    qformer_mlp_width: PositiveInt = 3072
    codebook_size: int = Field(CODEBOOK_SIZE, ge=1, le=CODEBOOK_SIZE)
    code_width: PositiveInt = 32
    decoder_width: PositiveInt = 768
    decoder_layers: PositiveInt = 4
    decoder_heads: PositiveInt = 12
    decoder_mlp_width: PositiveInt = 3072
    image_down_widths: tuple[PositiveInt, PositiveInt, PositiveInt] = (256, 128, 32)
    image_embed_width: PositiveInt = 1024


class SeedOptions(Options):
    tokenizer: str = "AILab-CVC/seed-tokenizer-2"
    vit: str | None = None
    unclip: str = "sd2-community/stable-diffusion-2-1-unclip"
    template: str = Field("USER: {prompt}\nASSISTANT:", pattern=r"\{prompt\}")
    offload: bool = False
    steps: PositiveInt = 20
    sizes: Sizes = Sizes()
