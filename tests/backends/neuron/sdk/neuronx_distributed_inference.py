"""Stands in for the parts of NxD Inference 0.8 (SDK 2.28) that framequeue uses, with transformers' Llama for the chip.

It refuses what that release refuses, and is silently wrong where that release is. It also refuses unknown settings,
which the release only logs.
"""

import json
import sys
from pathlib import Path

import torch
import torch_neuronx
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

__path__ = []
for _name in ("", ".config", ".image_to_text_model_wrapper", ".llama.modeling_llama", ".pixtral.modeling_pixtral"):
    sys.modules[f"{__name__}.models{_name}"] = sys.modules[__name__]

_FIRST = ("input_ids", "attention_mask", "position_ids", "seq_ids", "sampling_params")
IMAGE_TO_TEXT_MODEL_WRAPPER_INPUT_KEYS = (
    *_FIRST,
    *(f"unused_{x}" for x in range(17)),
    "vision_embeddings",
    "vision_mask",
)


class NeuronConfig:
    def __init__(self, **given):
        rows, length = given.get("batch_size", 1), given.get("seq_len", 128)
        defaults = {"tp_degree": 1, "batch_size": rows, "ctx_batch_size": rows, "is_continuous_batching": False}
        defaults |= {"seq_len": length, "torch_dtype": torch.bfloat16, "save_sharded_checkpoint": False}
        defaults |= {"enable_bucketing": False, "context_encoding_buckets": None, "token_generation_buckets": None}
        defaults |= {"quantized": False, "quantized_checkpoints_path": None, "modules_to_not_convert": None}
        defaults |= {"quantization_type": "per_tensor_symmetric", "quantization_dtype": "int8"}
        assert given.keys() <= defaults.keys(), "Unexpected keyword arguments"
        vars(self).update(defaults | given)
        for buckets in (self.context_encoding_buckets, self.token_generation_buckets):
            assert max(buckets or [0]) <= length, f"A bucket should be <= {length}"
        assert not self.quantized or self.quantized_checkpoints_path, "quantized_checkpoints_path is required"


class LlamaInferenceConfig:
    def __init__(self, neuron_config, **fields):
        required = {"hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads", "pad_token_id"}
        required |= {"vocab_size", "max_position_embeddings", "rope_theta", "rms_norm_eps", "hidden_act"}
        assert required <= fields.keys(), f"Config must define {required - fields.keys()}"
        self.neuron_config, self.fields = neuron_config, fields


class NeuronPixtralTextModel:
    pass


class ImageToTextModelWrapper:
    def __init__(self, application, reads):
        neuron = application.neuron
        self._application, self._reads = application, reads
        listed = neuron.context_encoding_buckets if reads else neuron.token_generation_buckets
        self._buckets = sorted((neuron.enable_bucketing and listed) or [neuron.seq_len])
        self._rows = neuron.ctx_batch_size if reads else neuron.batch_size

    def get_target_bucket(self, *args):
        length = args[1].shape[1]
        if length > self._buckets[-1]:
            raise ValueError(f"Input len {length} exceeds largest bucket")
        return next((bucket for bucket in self._buckets if length < bucket), self._buckets[-1])

    def _as_traced(self, args):
        args = [x.int() if x.dtype == torch.int64 else x for x in args]
        bucket, rows = self.get_target_bucket(*args), self._rows
        dtype, width = self._application.neuron.torch_dtype, self._application.config.fields["hidden_size"]
        for index, filler in enumerate([0, 0, 1]):
            if self._reads or index == 1:
                args[index] = pad(args[index], (0, bucket - args[index].shape[1]), value=filler)
        if self._reads and args[23].shape[1] != bucket:
            args[22:] = torch.zeros(1, bucket, width, dtype=dtype), torch.full((1, bucket, 1), bucket - 1).int()
        active = bucket if self._reads else 1
        traced = [(shape, torch.int32) for shape in ((rows, active), (rows, bucket), (rows, active), (rows,))]
        traced += [((rows, 3), torch.float32), *[((0,), torch.float32)] * 17]
        visual = [((rows, bucket, width), dtype), ((rows, bucket, 1), torch.int32)]
        if [(x.shape, x.dtype) for x in args] != traced + (
            visual if self._reads else [((0,), dtype), ((0,), torch.bool)]
        ):
            raise RuntimeError("no graph was traced for inputs of these shapes and types")
        return args

    @torch.no_grad()
    def __call__(self, *args):
        ids, mask, positions, slots, *_, visual, places = self._as_traced(args)
        model, cache = self._application.model, self._application.cache  # Embeddings stand for keys and values.
        embeddings, logits = model.get_input_embeddings()(ids), []
        for row, slot in enumerate(
            slots.tolist() if self._application.neuron.is_continuous_batching else range(len(ids))
        ):
            last = int(positions[row].max())
            if self._reads:
                embeddings[row, places[row, :, 0]] = visual[row].float()
                cache[slot, : ids.shape[1]] = embeddings[row]
            else:
                cache[slot, last] = embeddings[row, 0]
            seen = torch.tensor([*(x for x in mask[row].nonzero()[:, 0].tolist() if not self._reads or x < last), last])
            logits.append(model(inputs_embeds=cache[slot, seen][None], position_ids=seen[None]).logits[0, -1:])
        return torch.stack(logits)


class NeuronLlamaForCausalLM:
    _model_cls = None

    def __init__(self, model_path, config):
        self._weights, self.config, self.neuron = model_path, config, config.neuron_config
        if self._model_cls is not NeuronPixtralTextModel:
            raise NotImplementedError("encode_vision_to_input is not implemented")
        self.context_encoding_model = self.get_model_wrapper_cls()(self, reads=True)
        self.token_generation_model = self.get_model_wrapper_cls()(self, reads=False)

    def _description(self):
        neuron = vars(self.neuron) | {"quantized_checkpoints_path": None}
        return json.dumps([neuron, self.config.fields], default=str)

    def _checkpoint(self):
        neuron = self.neuron
        weights = load_file(
            Path(neuron.quantized_checkpoints_path if neuron.quantized else self._weights) / "model.safetensors"
        )
        for name, weight in list(weights.items()):
            layer = name.removesuffix(".weight")
            linear = layer.endswith(("_proj", "lm_head"))
            if neuron.quantized and linear and layer not in (neuron.modules_to_not_convert or []):
                scale = weights.pop(f"{layer}.scale")
                expected = (len(weight), 1) if neuron.quantization_type == "per_channel_symmetric" else (1,)
                if (weight.dtype, scale.shape) != (torch.int8, expected):
                    raise RuntimeError(f"expected int8 weights and a scale of shape {expected} for {layer}")
                weights[name] = weight * scale
        return weights

    def compile(self, compiled_model_path):
        folder = Path(compiled_model_path + "/")  # The release joins its paths as strings.
        (folder / "model.pt").write_text(self._description())
        if self.neuron.save_sharded_checkpoint:
            (folder / "weights").mkdir()
            save_file(self._checkpoint(), folder / "weights" / "tp0_sharded_checkpoint.safetensors")

    def load(self, compiled_model_path):
        folder, neuron = Path(compiled_model_path + "/"), self.neuron
        if (folder / "model.pt").read_text() != self._description() or neuron.tp_degree > torch_neuronx.start_runtime():
            raise RuntimeError("the graphs do not fit this configuration or these cores")
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**self.config.fields)).eval()
        shard = folder / "weights" / "tp0_sharded_checkpoint.safetensors"
        self.model.load_state_dict(
            load_file(shard) if neuron.save_sharded_checkpoint else self._checkpoint(), strict=False
        )
        self.cache = torch.zeros(neuron.batch_size, neuron.seq_len, self.config.fields["hidden_size"])
