"""The tensors of GPTQ, AWQ and compressed-tensors, decoded. Each keeps eight codes in an int32, low nibble first."""

import warnings

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.formats.int4.packing import MAX_CODE, SYMMETRIC_ZERO
from gemmtune.kernels.models.codes import Codes

WORD_CODES = 8
ONE_IN_EACH_NIBBLE = 0x11111111
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble holds each of eight consecutive outputs
STORED_SYMMETRIC_ZERO = {1: SYMMETRIC_ZERO - 1, 2: SYMMETRIC_ZERO}  # by GPTQ version
GROUPS_FOR_A_MEAN = 1024


def decode_gptq(
    qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, g_idx: torch.Tensor | None, version: int
) -> Codes:
    if version not in (1, 2):
        raise InputError(f"the GPTQ version must be 1 or 2, not {version!r}")
    groups, n = _sides(scales, "scales")
    _require_words(qweight, "qweight", (_sides(qweight, "qweight")[0], n), "GPTQ")
    _require_words(qzeros, "qzeros", (groups, ceil_div(n, WORD_CODES)), "GPTQ")
    q = _nibbles(qweight.T)
    return Codes(q, scales.T, _gptq_zeros(qzeros, q, version).T, g_idx)


def decode_awq(qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor) -> Codes:
    groups, n = _sides(scales, "scales")
    words = ceil_div(n, WORD_CODES)
    _require_words(qweight, "qweight", (_sides(qweight, "qweight")[0], words), "AWQ (GEMM)")
    _require_words(qzeros, "qzeros", (groups, words), "AWQ (GEMM)")
    q, zeros = (_nibbles(each).unflatten(1, (words, -1))[..., AWQ_NIBBLES].flatten(1) for each in (qweight, qzeros))
    return Codes(q.T[:n], scales.T, zeros.T[:n])


def decode_compressed(
    packed: torch.Tensor,
    scales: torch.Tensor,
    zero_point: torch.Tensor | None,
    g_idx: torch.Tensor | None,
    shape: torch.Tensor | None,
) -> Codes:
    n, groups = _sides(scales, "weight_scale")
    k = _sides(packed, "weight_packed")[1] * WORD_CODES
    if shape is not None:
        if shape.shape != (2,) or shape[0] != n:
            raise InputError(f"weight_shape must be [{n}, K] to go with weight_scale, not {shape.flatten().tolist()}")
        k = int(shape[1])
    _require_words(packed, "weight_packed", (n, ceil_div(k, WORD_CODES)), "compressed-tensors")
    if zero_point is None:
        zeros = None
    elif zero_point.dtype == torch.int8:  # Older files leave zero points signed and unpacked.
        zeros = zero_point + SYMMETRIC_ZERO
    else:
        _require_words(zero_point, "weight_zero_point", (ceil_div(n, WORD_CODES), groups), "compressed-tensors")
        zeros = _nibbles(zero_point.T).T[:n]
    unset = g_idx is None or bool((g_idx == -1).all())  # The library's mark for groups in their natural order.
    return Codes(_nibbles(packed)[:, :k], scales, zeros, None if unset else g_idx)


def _gptq_zeros(qzeros: torch.Tensor, q: torch.Tensor, version: int) -> torch.Tensor:
    """[groups, N]. Version 1 stores each zero point less one, and files are known to name the wrong version."""
    stored = _nibbles(qzeros)[:, : len(q)]
    other, label = 3 - version, f"GPTQ tensors labelled v{version}"
    if (stored == STORED_SYMMETRIC_ZERO[other]).all():
        warnings.warn(f"{label} have the zero points of symmetric v{other}, and are read as that", stacklevel=1)
        return torch.full_like(stored, SYMMETRIC_ZERO)
    zeros = stored
    if version == 1:
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour. This repays it.
        zeros = _nibbles(qzeros + ONE_IN_EACH_NIBBLE)[:, : len(q)]
        if (stored == MAX_CODE).any():
            warnings.warn(
                f"{label} hold a zero point of 0, which AutoGPTQ stores wrongly; it is read as GPTQModel writes it",
                stacklevel=1,
            )
    # Trained weights average to nothing, so a mean of one whole step is a sign, though no proof, of the other version.
    lead = float(zeros.float().mean() - q.mean(dtype=torch.float32))
    if zeros.numel() >= GROUPS_FOR_A_MEAN and abs(lead - (other - version)) < 0.25:
        warnings.warn(f"{label} are off centre by one step; if results are poor, label them v{other}", stacklevel=1)
    return zeros


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """int32 [rows, words] as uint8 [rows, 8 words]."""
    pairs = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return torch.stack([pairs & 0xF, pairs >> 4], 1).view(len(words), -1)


def _sides(tensor: torch.Tensor, name: str) -> tuple[int, int]:
    if tensor.dim() != 2 or tensor.numel() == 0:
        raise InputError(f"{name} must be a matrix that is not empty, not of shape {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def _require_words(tensor: torch.Tensor, name: str, shape: tuple[int, int], layout: str) -> None:
    if tensor.dtype != torch.int32 or tensor.shape != shape:
        raise InputError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but 4-bit {layout} with these scales has "
            f"torch.int32 {list(shape)}; check the format and the bit width"
        )
