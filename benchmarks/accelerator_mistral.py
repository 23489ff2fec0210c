"""A small random Mistral on Neuron, by the video model's route, beside transformers in fp32 on the CPU."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from framequeue.backends.devices import open_backend
from framequeue.backends.neuron.mistral_weights import Checkpoint
from framequeue.catalog import Entry
from framequeue.settings import Settings

# Heads of the real size, grouped as the real ones are.
SHAPE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
VOCABULARY, STEPS = 1024, 4
LENGTHS = [128, 256]
PROMPTS = (60, 126)  # The second outgrows the first padded length while it goes on.


@torch.no_grad()
def both_logits(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """The chip's and the CPU's, after each of two prompts with visual embeddings and after each further token."""
    torch.manual_seed(0)
    config = transformers.MistralConfig(vocab_size=VOCABULARY, num_hidden_layers=2, head_dim=128, **SHAPE)
    model = transformers.MistralForCausalLM(config).eval()
    table = model.get_input_embeddings().weight.detach()
    entry = entry.model_copy(update={"precision": "8bit", "batch_size": len(PROMPTS)})
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        chip = open_backend(entry, Settings(), print).mistral(Checkpoint(Path(folder), table), LENGTHS)

    ids, positions = torch.randint(VOCABULARY, (len(PROMPTS), LENGTHS[-1])), list(range(5, 45))
    embeddings = table[ids]
    embeddings[:, positions] = visual = torch.randn_like(embeddings[:, positions])
    expected = model(inputs_embeds=embeddings).logits
    slots, ends = torch.arange(len(PROMPTS)), torch.tensor(PROMPTS)
    ours = [chip.read(x, ids[x, :end].tolist(), visual[x], positions)[None] for x, end in enumerate(PROMPTS)]
    ours += [chip.step(ids[slots, ends + step].tolist(), (ends + step).tolist()) for step in range(STEPS)]
    return torch.cat(ours).numpy(), torch.cat([expected[slots, ends + step] for step in range(-1, STEPS)]).numpy()
