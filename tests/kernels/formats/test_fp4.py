import io

import pytest
import torch

from gemmtune.kernels import Config, fp4_gemm, pack_fp4, quantize_fp4, quantize_int4
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from tests.kernels import sweep
from tests.samples import assert_product

FORMATS, DTYPES = ("mxfp4", "nvfp4"), (torch.float16, torch.bfloat16)
E4M3 = torch.float8_e4m3fn
HOPPER, AMPERE = Config("hopper-32x64x128-w1x2-s8", 2), Config("ampere-32x128x128-w2-s4", 2)
CPU = torch.device("cpu")


def e2m1(codes):
    """From the bits' meaning."""
    exponent, mantissa = (codes >> 1 & 3).double(), (codes & 1).double() / 2
    return torch.where(exponent == 0, mantissa, (1 + mantissa) * (exponent - 1).exp2()) * (
        1 - (codes >> 3).double() * 2
    )


def paired(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def every_weight(format, dtype):
    """Each byte of scale but NaN, in each place of a row, with each code. Also their values."""
    size = 32 if format == "mxfp4" else 16
    rows, groups = torch.arange(256)[:, None], torch.arange(128 // size)
    if format == "mxfp4":  # A row spans as far as the docs say is exact.
        below = torch.tensor([0, 1, 9, 24 if dtype == torch.float16 else 133])
        scales = (rows.clamp(max=254) - below[(rows + groups) % 4]).clamp(min=0).byte()
        sizes = (scales.double() - 127).exp2()
    else:
        scales = ((rows + groups * 37) % 256).byte()
        scales = scales.masked_fill(scales & 127 == 127, 0).view(E4M3)
        sizes = scales.double()
    codes, sizes = (torch.arange(128) + rows // 4) % 16, sizes.repeat_interleave(size, 1)
    codes[(e2m1(codes) * sizes).float().isinf()] = 0
    return pack_fp4(paired(codes), scales, dtype=dtype), e2m1(codes) * sizes


def assert_decodes_exactly(format, dtype, config, device):
    w, values = every_weight(format, dtype)
    y = fp4_gemm(torch.eye(128, dtype=dtype, device=device), w.to(device), config=config)
    assert torch.equal(y.cpu(), values.T.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
class TestEveryCodeAndScale:
    def test_dequantises_exactly(self, format, dtype):
        w, values = every_weight(format, dtype)
        assert torch.equal(w.dequantize(torch.float32).double(), values)

    def test_is_exact_on_the_cpu(self, format, dtype):
        assert_decodes_exactly(format, dtype, None, CPU)

    def test_is_exact_in_the_emulator(self, format, dtype, emulated):
        assert_decodes_exactly(format, dtype, HOPPER if dtype == torch.bfloat16 else AMPERE, CPU)

    @pytest.mark.gpu
    @pytest.mark.parametrize("config", [None, AMPERE, Config("triton-32x64x128-w4-s2")], ids=str)
    def test_is_exact_on_a_gpu(self, format, dtype, config):
        assert_decodes_exactly(format, dtype, config, torch.device("cuda:0"))


def test_a_scale_far_below_its_rows_largest_flushes_to_zero_in_fp16(emulated):
    scales = torch.tensor([[140, 110, 109, 0]], dtype=torch.uint8)
    w = pack_fp4(torch.full((1, 64), 0x77, dtype=torch.uint8), scales, dtype=torch.float16)
    y = fp4_gemm(torch.eye(128).half()[::32], w, config=AMPERE)
    assert y.flatten().tolist() == [6 * 2**13, 0, 0, 0]


@pytest.mark.parametrize(
    ("key", "config"),
    [
        (Mxfp4Key(70, 2880), Config("hopper-8x128x256-w2x1-s4-stream", 8)),
        (GroupedKey.of(Nvfp4Key(130, 2880, "bf16"), experts=3), Config("hopper-8x128x128-w1x1-s4", 3)),
        (GroupedKey(70, 2880, groups="9x96+70x2880", weights="mxfp4"), AMPERE),
    ],
    ids=str,
)
def test_row_scales_leave_the_bias_and_the_residual_alone_when_k_is_split(key, config, emulated):
    for m in (3, 4, 5, 6):  # Each draws its own addends.
        sweep.check(key, m, config, CPU)


@pytest.mark.parametrize("format", FORMATS)
def test_rounding_gives_each_weight_its_nearest_value(format):
    weight = (torch.randn(2, 70, 96) * torch.logspace(-3, 0, 70)[:, None]).bfloat16()
    weight[0, 0] = 0
    w = quantize_fp4(weight, format)
    largest = weight.float().unflatten(2, (-1, w.group_size)).abs().amax(3)
    if format == "mxfp4":
        steps = (largest.double().log2().floor() - 2).exp2()
    else:
        tensor_scales = largest.amax((1, 2), keepdim=True) / (6 * 448)
        steps = (largest / 6 / tensor_scales).to(E4M3).double() * tensor_scales
    choices = steps.repeat_interleave(w.group_size, 2)[..., None] * e2m1(torch.arange(16))
    least = (choices - weight[..., None]).abs().amin(3)
    torch.testing.assert_close((w.dequantize(torch.float64) - weight).abs(), least, rtol=0, atol=1e-6)
    assert (w.dequantize() - weight).float().norm() < 0.13 * weight.float().norm()


def test_ties_round_to_even_codes():
    weight = torch.zeros(1, 32).half()
    weight[0, :8] = torch.tensor([0.25, 0.75, 1.25, -1.75, 2.5, 3.5, 5, 7.5])
    assert quantize_fp4(weight).dequantize()[0, :8].tolist() == [0, 1, 1, -2, 2, 4, 4, 6]


@pytest.mark.parametrize("format", FORMATS)
def test_weights_survive_saving(format):
    w, file = quantize_fp4(torch.randn(3, 70, 96).bfloat16(), format), io.BytesIO()
    torch.save(w, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).dequantize(), w.dequantize())


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1, 1), (3, 3), (3, 3, 1)], ids=str)
def test_the_tensor_scale_is_for_all_or_for_each_expert_or_row(shape):
    codes, scales, given = torch.randint(16, (3, 3, 32)), torch.rand(3, 3, 2).to(E4M3), torch.randn(shape)
    given.view(-1)[1:2] = 0
    expected = e2m1(codes) * scales.double().repeat_interleave(16, 2) * given.view(*shape, *[1] * (3 - len(shape)))
    torch.testing.assert_close(pack_fp4(paired(codes), scales, given).dequantize(torch.float32), expected.float())


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_compiles(format):
    w, x = quantize_fp4(torch.randn(8, 2880).half(), format), torch.randn(3, 2880).half()
    y = torch.compile(lambda x: fp4_gemm(x, w), backend="eager", fullgraph=True)(x)
    assert_product(y, x, w.dequantize(torch.float32))


CODES, SCALES = torch.full((2, 16), 0x77, dtype=torch.uint8), torch.full((2, 1), 127, dtype=torch.uint8)
NV_SCALES = torch.ones(2, 2).to(E4M3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_fp4(CODES.int(), SCALES), "two codes in a byte"),
        (lambda: pack_fp4(CODES, SCALES.half()), "scales must be uint8"),
        (lambda: pack_fp4(CODES, NV_SCALES, format="mxfp4"), "scales must be uint8"),
        (lambda: pack_fp4(CODES[:, :8], SCALES), r"codes must be \[2, 16\]"),
        (lambda: pack_fp4(CODES, SCALES + 128), "NaN"),
        (lambda: pack_fp4(CODES, SCALES + 127), "overflow"),
        (lambda: pack_fp4(CODES, SCALES, 2.0), "no tensor scale"),
        (lambda: pack_fp4(CODES, (NV_SCALES.float() * torch.nan).to(E4M3)), "NaN"),
        (lambda: pack_fp4(CODES, NV_SCALES, torch.inf), "tensor scale must be"),
        (lambda: pack_fp4(CODES, NV_SCALES, torch.nan), "tensor scale must be"),
        (lambda: pack_fp4(CODES, NV_SCALES, torch.ones(3)), "each expert or row"),
        (lambda: pack_fp4(CODES, SCALES, dtype=torch.float32), "float16 or bfloat16"),
        (lambda: quantize_fp4(torch.ones(2, 48).half()), "pad K"),
        (lambda: quantize_fp4(torch.ones(2, 32).half(), "fp4"), "'mxfp4' or 'nvfp4'"),
        (lambda: quantize_fp4(torch.full((2, 32), torch.nan).half()), "NaN"),
        (lambda: fp4_gemm(torch.ones(1, 32).half(), quantize_int4(torch.ones(2, 32).half(), 32)), "pack_fp4"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()
