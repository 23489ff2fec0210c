"""SEED-LLaMA: a Llama that reads and writes pictures as 32 codes each."""

from framequeue.models.seed.model import SeedLlama

__all__ = ["SeedLlama"]
