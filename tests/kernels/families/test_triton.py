import numpy as np
import pytest
import torch

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import MI300, python

triton = pytest.importorskip("triton")

INTERPRET = """
import torch
from gemmtune.kernels import Config, grouped_gemm, quantize_fp4
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.kernels.formats.test_fp4 import every_weight
from tests.kernels import sweep
from tests.kernels.ops.test_moe import Layer
from tests.samples import MI300, random_weights
from gemmtune.kernels.core.problem import Problem
from tests.samples import assert_product

torch.manual_seed(0)
cpu = torch.device("cpu")
for name, key, m, kbatch in [
    ("triton-16x64x128-w4-s2", Int4Key(64, 256), 3, 1),
    ("triton-16x128x128-w8-s2", Int4Key(131, 416, group_size=32, zero_points=True), 19, 3),
    ("triton-32x64x128-w4-s3", Int4Key(70, 320, group_size=64), 33, 2),
    ("triton-64x64x128-w4-s2", Int4Key(5, 201, group_size=-1, zero_points=True), 2, 8),
    ("triton-16x128x128-w8-s2", Mxfp4Key(131, 416), 19, 2),
    ("triton-16x64x128-w4-s2", Nvfp4Key(70, 2880), 3, 2),
]:
    w, values = random_weights(key, cpu)
    x, bias = (torch.randn(m, key.k) + 0.5).half(), torch.randn(key.n).half() if kbatch < 3 else None
    y = torch.full((m, key.n), torch.nan).half()
    catalog.instances(key)[name].bind(Problem(key, m), kbatch, (x, w.data, bias, y))(x, w.data, bias, y)
    assert_product(y, x, values, bias)
    print(name)

for format in ("mxfp4", "nvfp4"):
    (w, values), x, y = every_weight(format, torch.float16), torch.eye(128).half(), torch.empty(128, 256).half()
    instance = catalog.instances(w.key)["triton-128x128x128-w8-s2"]
    instance.bind(Problem(w.key, 128), 1, (x, w.data, None, y))(x, w.data, None, y)
    assert torch.equal(y, values.T.half())
    print(format)

devices.describe = lambda device: MI300
for key, m, name in [
    (GroupedKey(70, 160, experts=3, weights="mxfp4"), 40, "triton-16x64x128-w4-s2"),
    (GroupedKey(9, 48, experts=8, weights="nvfp4"), 5, "triton-32x128x128-w8-s2"),
    (GroupedKey(70, 160, groups="70x48+9x160", weights="nvfp4"), 21, "triton-16x128x128-w8-s2"),
]:
    sweep.check(key, m, Config(name), cpu)
    print(name)

w, x, counts = quantize_fp4(torch.randn(4, 8, 128).half()), torch.randn(20, 128).half(), [-5, 9, 2**40, 2**62]
assert_product(grouped_gemm(x, w, torch.tensor(counts))[9:], x[9:], w.dequantize(torch.float32)[2])

ids = [[0, -1, 3]] * 17 + [[1, 99, 0]]
for options in [
    {"format": "mxfp4", "width": 96, "activation": "swigluoai", "interleaved": True},
    {"format": "nvfp4", "width": 128},
    {"format": "int4", "width": 32},
]:
    Layer.random(cpu, ids, bias=True, **options).check(config=Config("triton-16x128x128-w8-s2"))
    print(options["format"])
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real kernels are tested on this machine")
@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter needs a NumPy before 2.4",
)
def test_the_interpreted_kernel_matches_float64():
    assert len(python("-c", INTERPRET, TRITON_INTERPRET="1").split()) == 14


@pytest.mark.parametrize(
    ("position", "key"),
    [
        (0, Int4Key(4096, 4096)),
        (-1, Int4Key(4095, 7392, "bf16", 32, zero_points=True)),
        (0, Mxfp4Key(2880, 2880, "bf16")),
        (-1, Nvfp4Key(64, 128)),
    ],
)
def test_the_kernel_compiles_for_gfx942(position, key):
    from triton.backends.compiler import GPUTarget

    from gemmtune.kernels.families.triton.main_loop import gemm

    instance = catalog.competitors(key, MI300)[position]
    constants = instance.constants(key)
    half = f"*{key.dtype}"
    types = {"x": half, "w": "*u8", "bias": half, "sums": half, "m": "i32", "x_stride": "i32"}
    source = triton.compiler.ASTSource(gemm, types | dict.fromkeys(constants, "constexpr"), constants)
    options = {"num_warps": instance.warps, "num_stages": instance.stages, "enable_fp_fusion": True}
    kernel = triton.compile(source, GPUTarget("hip", "gfx942", 64), options)
    assert "v_mfma" in kernel.asm["amdgcn"]
    assert kernel.metadata.shared <= 64 << 10


@pytest.mark.parametrize(
    ("position", "interleaved", "absent"), [(-1, False, ("residual", "scatter", "factors")), (0, True, ("gather",))]
)
def test_the_stacked_kernel_compiles_for_gfx942(position, interleaved, absent):
    from triton.backends.compiler import GPUTarget

    from gemmtune.kernels.families.triton.stacked_loop import stacked_gemm

    key = GroupedKey(5760, 2880, "bf16", experts=32, weights="mxfp4")
    instance = catalog.competitors(key, MI300)[position]
    constants = instance.constants(key.dense()) | dict.fromkeys(absent)
    constants |= {"EXPERTS": 32, "ACTIVATION": "swigluoai" if interleaved else "silu", "INTERLEAVED": interleaved}
    types = dict.fromkeys(("x", "out", "bias", "residual"), "*bf16") | {"w": "*u8", "factors": "*fp32", "m": "i32"}
    types |= dict.fromkeys(("counts", "gather", "scatter"), "*i32")
    types = {name: "constexpr" if name in constants else types.get(name, "i64") for name in stacked_gemm.arg_names}
    options = {"num_warps": instance.warps, "num_stages": instance.stages, "enable_fp_fusion": True}
    source = triton.compiler.ASTSource(stacked_gemm, types, constants)
    assert triton.compile(source, GPUTarget("hip", "gfx942", 64), options).metadata.shared <= 64 << 10


class Kernel:
    """Stands in for a Triton kernel, which is indexed by its grid."""

    def __init__(self, error=None):
        self.error, self.options = error, []

    def __getitem__(self, grid):
        if self.error:
            raise self.error
        return self.warmup

    def warmup(self, *arguments, **options):
        self.options.append(options)
        return self


def bind(monkeypatch, kernel):
    from gemmtune.kernels.families.triton import main_loop

    for name in ("gemm", "reduce"):
        monkeypatch.setattr(main_loop, name, kernel)
    key = Int4Key(64, 256)
    operands = torch.zeros(3, 256).half(), torch.zeros(key.weight_bytes()).byte(), None, torch.zeros(3, 64).half()
    return catalog.instances(key)["triton-16x64x128-w4-s2"].bind(Problem(key, 3), 2, operands), operands


def test_a_kernel_that_does_not_fit_is_a_compile_error_so_that_the_next_choice_serves(monkeypatch):
    with pytest.raises(CompileError, match="shared memory"):
        bind(monkeypatch, Kernel(triton.runtime.errors.OutOfResources(70000, 65536, "shared memory")))


def test_fp_fusion_is_never_left_to_tritons_default(monkeypatch):
    launch, operands = bind(monkeypatch, kernel := Kernel())
    launch(*operands)
    assert [options["enable_fp_fusion"] for options in kernel.options] == [True] * 3
