"""vLLM's Marlin, which uses the same instructions as the ampere family."""

from typing import NamedTuple

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.tuner.measure.peer import Linear
from gemmtune.tuner.measure.peers import vllm_library
from gemmtune.tuner.measure.quantized import Quantized, words


class Repacked(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None


def supports(key: DenseKey, device: torch.device) -> bool:
    fits = key.n % 64 == key.k % 64 == 0 and 0 in (key.n % 128, key.k % 128)
    return key.op in ("int4", "int8") and fits and vllm_library.capability(device) >= 80


def repack(weight: Quantized) -> Repacked:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    key, no_order = weight.key, marlin_utils.marlin_make_empty_g_idx(weight.codes.device)
    codes = ops.gptq_marlin_repack(words(weight.codes, key.bits).T.contiguous(), no_order, key.k, key.n, key.bits)
    scales = marlin_utils.marlin_permute_scales(
        weight.scales.to(TORCH_DTYPES[key.dtype]).T, key.k, key.n, key.group_size
    )
    if key.op == "mxfp4":
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales)
    if weight.zeros is None:
        return Repacked(codes, scales, None)
    return Repacked(codes, scales, marlin_utils.marlin_zero_points(weight.zeros.T, key.row_groups, key.n, key.bits))


def linear(weight: Quantized) -> Linear:
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    key, workspace = weight.key, marlin_utils.marlin_make_workspace_new(weight.codes.device)
    arguments = (*repack(weight), None, None, workspace, vllm_library.scalar_type(key), key.n, key.k)
    return lambda x: marlin_utils.apply_gptq_marlin_linear(x, *arguments, is_k_full=True)
