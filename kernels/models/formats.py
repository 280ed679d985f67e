"""The tensors of GPTQ, AWQ and compressed-tensors, decoded. Each fills an int32 with codes, lowest bits first."""

import warnings

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.formats.tensors import holds_integers
from gemmtune.kernels.models.codes import Codes

WORD_BITS = 32
ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble holds each of eight consecutive outputs
GROUPS_FOR_A_MEAN = 1024


def decode_gptq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None,
    version: int,
    bits: int = 4,
) -> Codes:
    if version not in (1, 2):
        raise InputError(f"the GPTQ version must be 1 or 2, not {version!r}")
    groups, n = _sides(scales, "scales")
    _require_words(qweight, "qweight", (_sides(qweight, "qweight")[0], n), "GPTQ", bits)
    _require_words(qzeros, "qzeros", (groups, _words(n, bits)), "GPTQ", bits)
    q = _unpack(qweight.T, bits)
    return Codes(q, scales.T, _gptq_zeros(qzeros, q, version, bits).T, g_idx, bits)


def decode_awq(qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor) -> Codes:
    groups, n = _sides(scales, "scales")
    words = _words(n, 4)
    _require_words(qweight, "qweight", (_sides(qweight, "qweight")[0], words), "AWQ (GEMM)", 4)
    _require_words(qzeros, "qzeros", (groups, words), "AWQ (GEMM)", 4)
    q, zeros = (_unpack(each, 4).unflatten(1, (words, -1))[..., AWQ_NIBBLES].flatten(1) for each in (qweight, qzeros))
    return Codes(q.T[:n], scales.T, zeros.T[:n])


def decode_compressed(
    packed: torch.Tensor,
    scales: torch.Tensor,
    zero_point: torch.Tensor | None,
    g_idx: torch.Tensor | None,
    shape: torch.Tensor | None,
    bits: int = 4,
) -> Codes:
    n, groups = _sides(scales, "weight_scale")
    k = _sides(packed, "weight_packed")[1] * WORD_BITS // bits
    if shape is not None:
        if shape.shape != (2,) or shape[0] != n:
            raise InputError(f"weight_shape must be [{n}, K] to go with weight_scale, not {shape.flatten().tolist()}")
        k = int(shape[1])
    _require_words(packed, "weight_packed", (n, _words(k, bits)), "compressed-tensors", bits)
    if zero_point is None:
        zeros = None
    elif zero_point.dtype == torch.int8:  # Older files leave zero points signed and unpacked.
        zeros = zero_point.int() + (1 << bits - 1)
    elif zero_point.is_floating_point():
        raise InputError(
            f"weight_zero_point holds unpacked zero points as {zero_point.dtype}, which some writers shift and others "
            "do not; save the checkpoint again with a current compressed-tensors"
        )
    else:
        _require_words(zero_point, "weight_zero_point", (_words(n, bits), groups), "compressed-tensors", bits)
        zeros = _unpack(zero_point.T, bits).T[:n]
    unset = g_idx is None or bool((g_idx == -1).all())  # The library's mark for groups in their natural order.
    return Codes(_unpack(packed, bits)[:, :k], scales, zeros, None if unset else g_idx, bits)


def as_words(values: torch.Tensor, bits: int) -> torch.Tensor:
    """compressed-tensors' unpacked `weight`, as its `weight_packed` would be."""
    half = 1 << bits - 1
    if values.dtype != torch.int8 or not _sides(values, "weight") or not holds_integers(values, -half, half - 1):
        raise InputError(f"weight must be int8, from {-half} to {half - 1}; check the format and the bit width")
    codes = F.pad(values.view(torch.uint8) + half, (0, -values.shape[1] % (WORD_BITS // bits)))
    return (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)


def _gptq_zeros(qzeros: torch.Tensor, q: torch.Tensor, version: int, bits: int) -> torch.Tensor:
    """[groups, N]. Version 1 stores each zero point less one, and files are known to name the wrong version."""
    stored, middle = _unpack(qzeros, bits)[:, : len(q)], 1 << bits - 1
    other, label = 3 - version, f"GPTQ tensors labelled v{version}"
    if (stored == middle - (other == 1)).all():
        warnings.warn(f"{label} have the zero points of symmetric v{other}, and are read as that", stacklevel=1)
        return torch.full_like(stored, middle)
    zeros = stored
    if version == 1:
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour. This repays it.
        zeros = _unpack(qzeros + ONE_IN_EACH_CODE[bits], bits)[:, : len(q)]
        if (stored == 2 * middle - 1).any():
            warnings.warn(
                f"{label} hold a zero point of 0, which AutoGPTQ stores wrongly; it is read as GPTQModel writes it",
                stacklevel=1,
            )
    # Trained weights average to nothing, so a mean of one whole step is a sign, though no proof, of the other version.
    offset = float(zeros.float().mean() - q.mean(dtype=torch.float32))
    if bits == 4 and zeros.numel() >= GROUPS_FOR_A_MEAN and abs(offset - (other - version)) < 0.25:
        warnings.warn(f"{label} are off centre by one step; if results are poor, label them v{other}", stacklevel=1)
    return zeros


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """int32 [rows, words] as uint8 [rows, codes]."""
    octets = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 0xF, octets >> 4], 1)).view(len(words), -1)


def _words(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, WORD_BITS)


def _sides(tensor: torch.Tensor, name: str) -> tuple[int, int]:
    if tensor.dim() != 2 or tensor.numel() == 0:
        raise InputError(f"{name} must be a matrix that is not empty, not of shape {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def _require_words(tensor: torch.Tensor, name: str, shape: tuple[int, int], layout: str, bits: int) -> None:
    if tensor.dtype != torch.int32 or tensor.shape != shape:
        raise InputError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but {bits}-bit {layout} with these scales has "
            f"torch.int32 {list(shape)}; check the format and the bit width"
        )
