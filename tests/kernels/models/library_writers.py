"""FP4 and W4A8 layers as compressed-tensors writes and decodes them, and gpt-oss's experts."""

import pytest
import torch

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*.gate"]}
GPT_OSS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


class Preset:
    """One of the library's schemes, by default in the format that it chooses for that."""

    def __init__(self, name, format=None):
        self.library = pytest.importorskip("compressed_tensors")
        self.scheme = self.library.quantization.preset_name_to_scheme(name, ["Linear"])
        self.format = format or self.library.compressors.format.infer_module_format(torch.nn.Linear, self.scheme).value

    @property
    def settings(self):
        config = {"config_groups": {"all": self.scheme}, "ignore": ["lm_head", "re:.*gate$"], "format": self.format}
        return self.library.QuantizationConfig(**config, quantization_status="compressed").model_dump(mode="json")

    def write(self, weight):
        """The layer's tensors, and their values."""
        utils, weights, state = self.library.quantization.utils, self.scheme.weights, {"weight": weight}
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = utils.generate_gparam(weight.min().float(), weight.max().float())
        low, high = weight.unflatten(1, (-1, weights.group_size)).aminmax(dim=2)
        state["weight_scale"], _ = utils.calculate_qparams(low, high, weights, state.get("weight_global_scale"))
        compressor = self.library.compressors.BaseCompressor.get_value_from_registry(self.format)
        tensors = compressor.compress(state, self.scheme)
        values = compressor.decompress(tensors, self.scheme)["weight"]
        if self.scheme.input_activations and self.scheme.input_activations.dynamic is not True:
            tensors["input_global_scale"] = torch.ones(1)
        return {leaf: each.contiguous() for leaf, each in tensors.items()}, values


class ModelOpt(Preset):
    """The same under ModelOpt's names, which a recording of that library confirms."""

    settings = MODELOPT

    def __init__(self):
        super().__init__("NVFP4A16")

    def write(self, weight):
        own, values = super().write(weight)
        scales = {"weight_scale_2": 1 / own["weight_global_scale"][0], "input_scale": torch.tensor(1.0)}
        return {"weight": own["weight_packed"], "weight_scale": own["weight_scale"], **scales}, values


def writer(name):
    """`name` is ModelOpt, or a preset and perhaps a format."""
    return ModelOpt() if name == "ModelOpt" else Preset(*name.split())


def with_gpt_oss_experts(state):
    """A dense gpt-oss's tensors, with random MXFP4 experts."""
    stored = {}
    for name, tensor in state.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = tensor.shape
            stored[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(119, 123, (experts, n, k // 32), dtype=torch.uint8)
        else:
            stored[name] = tensor.clone()
    return stored
