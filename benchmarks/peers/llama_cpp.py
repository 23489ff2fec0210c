"""Times llama.cpp on a checkpoint's Llama decoder in Q8_0. It runs in the peers' environment.

`llama-bench` feeds random tokens, so the file needs the weights and no vocabulary.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import transformers

order = json.loads(sys.argv[1])
model = transformers.AutoModelForImageTextToText.from_pretrained(order["source"], revision=order["revision"])
config = model.config.get_text_config()
weights = {f"model.{name}": weight for name, weight in model.get_decoder().state_dict().items()}
weights["lm_head.weight"] = model.get_output_embeddings().weight.detach()

with tempfile.TemporaryDirectory() as folder:
    writer = gguf.GGUFWriter(file := Path(folder, "decoder.gguf"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names, q8 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weight in weights.items():
        theirs, values = names.get_name(name, [".weight"]), weight.float().numpy()
        if values.ndim == 2:
            writer.add_tensor(theirs, gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(theirs, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = {"-m": file, "-t": order["threads"], "-d": order["prompt"], "-p": 0, "-n": order["tokens"], "-fa": "0,1"}
    words = [str(word) for pair in options.items() for word in pair]
    runs = json.loads(subprocess.check_output([order["program"], *words, "-o", "json"]))
print(json.dumps({"tokens a second": max(rate for run in runs for rate in run["samples_ts"])}))
