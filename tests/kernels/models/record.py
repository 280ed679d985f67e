"""Records how a format's own library packs random weights, and what it decodes from the result.

These releases need another torch or transformers, or are no longer maintained, so the tests read the recordings in
data/. To make one, install the library with `pip install --no-deps --target FOLDER`, add what it imports, and run
`PYTHONPATH=FOLDER python tests/kernels/models/record.py LIBRARY`.
"""

import importlib.metadata
import importlib.util
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

N, K = 32, 96
GPTQ_TENSORS = ("qweight", "qzeros", "scales", "g_idx")


def sample(group=32, symmetric=False, act_order=False, least_zero=1):
    """A layer whose weights lie on a 4-bit grid, with its scales, zero points and groups."""
    size = K if group == -1 else group
    scales = (torch.rand(N, K // size) / 50 + 0.01).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(least_zero, 16, scales.shape)
    g_idx = (torch.randperm(K) if act_order else torch.arange(K)) // size
    linear = torch.nn.Linear(K, N, bias=False).requires_grad_(False)
    linear.weight.data = (torch.randint(16, (N, K)) - zeros[:, g_idx]) * scales[:, g_idx]
    return linear, scales, zeros, g_idx.int()


def tensors(layer, names):
    return {name: getattr(layer, name).clone() for name in names}


def auto_gptq():
    import transformers.pytorch_utils  # noqa: F401 (The layer uses it without importing it.)

    # The package's __init__ needs transformers 4, but this one file does not.
    root = Path(importlib.util.find_spec("auto_gptq").origin).parent
    layer_type = runpy.run_path(root / "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    cases = {
        "symmetric": {"symmetric": True},
        "asymmetric": {},
        "act_order": {"act_order": True},
        "per_channel": {"group": -1},
    }
    for name, options in cases.items():
        linear, scales, zeros, g_idx = sample(**options)
        layer = layer_type(4, options.get("group", 32), K, N, False)
        layer.pack(linear, scales, zeros.float(), g_idx)
        yield f"gptq/{name}", linear, tensors(layer, GPTQ_TENSORS), layer(torch.eye(K).half()).T


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, options in {"symmetric": {"symmetric": True}, "zero_act_order": {"act_order": True}}.items():
        linear, scales, zeros, g_idx = sample(**options, least_zero=0)
        layer = TorchLinear(4, 32, "symmetric" in options, "act_order" in options, K, N)
        layer.pack_original(linear, scales, zeros, g_idx)
        layer.post_init()
        decoded = layer.dequantize_weight().T
        yield f"gptq_v2/{name}", linear, tensors(layer, GPTQ_TENSORS), decoded
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=4, pack_dtype=torch.int32))
        yield f"gptq/{name}", linear, tensors(layer, GPTQ_TENSORS), decoded


def autoawq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = sample(least_zero=0)
    layer = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T)
    packed = tensors(layer, ("qweight", "qzeros", "scales"))
    yield "awq/asymmetric", linear, packed, dequantize_gemm(**packed, bits=4, group_size=32).T


def compressed_tensors():
    """For release 0.10, which still writes act-order. The tests call the current one directly."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    linear, scales, zeros, g_idx = sample(act_order=True, symmetric=True)
    compressor, settings = PackedQuantizationCompressor(), QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    packed = compressor.compress_weight(linear.weight, scales, settings, (zeros - 8).to(torch.int8), g_idx)
    packed |= {"weight_scale": scales, "weight_g_idx": g_idx}
    yield "compressed-tensors/act_order", linear, packed, compressor.decompress_weight(packed, settings)


def nvidia_modelopt():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight = (torch.randn(N, K) * torch.logspace(-3, 0, N)[:, None]).bfloat16()
    codes, scales, tensor_scale = NVFP4QTensor.quantize(weight, 16)
    decoded = codes.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    packed = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": tensor_scale}
    yield "modelopt/nvfp4", SimpleNamespace(weight=decoded), packed | {"original": weight}, decoded


def main(library):
    torch.manual_seed(0)
    recorders = auto_gptq, gptqmodel, autoawq, compressed_tensors, nvidia_modelopt
    recorder = {each.__name__: each for each in recorders}[library]
    recorded = {}
    for case, linear, packed, decoded in recorder():
        assert torch.equal(decoded, linear.weight), f"{library} does not read back what it wrote for {case}"
        recorded |= {
            f"{case}.{name}": each.contiguous().clone() for name, each in {**packed, "decoded": decoded}.items()
        }
    save_file(
        recorded, Path(__file__).with_name("data") / f"{library}-{importlib.metadata.version(library)}.safetensors"
    )


if __name__ == "__main__":
    main(sys.argv[1])
