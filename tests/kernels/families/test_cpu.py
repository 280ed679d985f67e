"""The native kernel, on each instruction set that this machine has, and the torch operations that stand in for it."""

import collections
import dataclasses
import functools
import itertools
import shutil
import subprocess
import warnings

import pytest
import torch

from gemmtune.kernels import Config, set_batch_invariant, warmup
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import ScaleType
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.cpu import native
from gemmtune.kernels.families.cpu.schedule import Schedule
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from gemmtune.kernels.formats.int4.format import INT4, Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.tuner.measure.quantized import Quantized
from tests.kernels.sweep import Inputs, check, grouped_weights
from tests.samples import assert_product, random_weights

CPU = torch.device("cpu")
KEYS = [
    Int4Key(200, 2432),
    Int4Key(67, 224, "bf16", 32),
    Int4Key(70, 1216, "bf16", 64, zero_points=True),
    Int4Key(131, 416, "fp16", 32, zero_points=True),
    Int8Key(70, 1201, "bf16"),
    Int8Key(5, 672, "fp16", 32),
    Mxfp4Key(129, 2880, "bf16"),
    Nvfp4Key(100, 1040, "fp16"),
]
WHOLE = Schedule(64, 128, 256, kbatch=1, batch_invariant=False)
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def _built_afresh():
    caches = native.kernel, native._library, native._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=[pytest.param(name, marks=needs_compiler) for name in ("AVX512", "AVX2", "DEFAULT")])
def instruction_set(request, monkeypatch):
    if request.param not in ("DEFAULT", own := torch.backends.cpu.get_cpu_capability()) and own != "AVX512":
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


@pytest.fixture
def invariant():
    threads = torch.get_num_threads()
    set_batch_invariant(True)
    yield
    set_batch_invariant(False)
    torch.set_num_threads(threads)


def multiply(x, w, *addends, dtype=torch.float32):
    out = torch.empty(len(x), w.n, dtype=dtype)
    native.kernel(w.key, x.dtype)(WHOLE, x, w.data, out, list(addends))
    return out


@pytest.mark.slow
@pytest.mark.usefixtures("instruction_set")
def test_each_instruction_set_matches_float64():
    configs = itertools.cycle([Config("cpu-64x128x256", 3), Config("cpu-512x256x1024"), Config("cpu-64x512x512", 2)])
    for key, m in itertools.product(KEYS, (1, 2, 3, 4, 6, 7, 8, 69)):
        assert native.kernel(key, TORCH_DTYPES[key.dtype])
        check(key, m, next(configs), CPU)


@pytest.mark.usefixtures("instruction_set")
def test_sums_keep_the_accuracy_of_float32_and_a_rows_bits_in_any_batch():
    for key in KEYS:
        w, values = random_weights(key, CPU)
        x = torch.randn(9, key.k).add(1).to(w.dtype)
        y = multiply(x, w)
        assert (y - x.double() @ values.double().T).norm() < 2**-21 * y.norm()
        assert all(torch.equal(multiply(x[-m:], w), y[-m:]) for m in range(1, 9))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("key", "dtype", "scales"),
    [
        (Mxfp4Key(253, 64, "bf16"), torch.float8_e8m0fnu, range(253)),  # Above that, 6 times the scale overflows.
        (Nvfp4Key(127, 32, "fp16"), torch.float8_e4m3fn, range(127)),
        (Int4Key(1024, 64, "fp16", 32), torch.float16, range(0, 0x6000, 24)),
    ],
)
def test_every_code_and_scale_decodes_exactly_beside_any_other(key, dtype, scales):
    stored = torch.tensor([scales, scales[::-1]]).T.to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    weights = Quantized(key, (torch.arange(key.k) % 16).byte().repeat(key.n, 1), stored.view(dtype), None)
    w = weights.packed()
    assert torch.equal(multiply(torch.eye(key.k, dtype=w.dtype), w).T, weights.values())


@needs_compiler
def test_subnormal_fp16_scales_count_on_a_thread_that_flushes_subnormal_floats():
    w = Quantized(Int4Key(1, 128), torch.full((1, 128), 9).byte(), torch.tensor([[2**-20]]).half(), None).packed()
    torch.set_flush_denormal(True)
    try:
        assert multiply(torch.ones(1, 128).half(), w).item() == 2**-13
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(dtype):
    (w, _), x = random_weights(Int4Key(1024, 128), CPU), torch.zeros(64, 128).half()
    every = torch.arange(1 << 16).to(torch.uint16).view(dtype).view(64, 1024)
    assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    assert_equal(multiply(x, w, every), every.float())
    ties = every.float() + (every.view(torch.int16).add(1).view(dtype).float() - every.float()) / 2
    for values in (every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), every.float() * 1.0003):
        assert_equal(multiply(x, w, values, dtype=dtype), values.to(dtype))


@pytest.mark.usefixtures("invariant")
@pytest.mark.filterwarnings("ignore:gemmtune cannot build")
@pytest.mark.parametrize(
    ("key", "compiler"),
    [
        (Int4Key(130, 1120, group_size=32), "cc"),
        (Int4Key(130, 1120, group_size=32), "no-such-compiler"),
        (GroupedKey(130, 1120, group_size=32, experts=2), "cc"),
        (GroupedKey(130, 1101, bits=16, experts=2), "cc"),
    ],
)
def test_all_tiles_of_one_kbatch_give_a_row_the_same_bits_in_any_batch_and_on_any_threads(key, compiler, monkeypatch):
    """A large bias, which the products cancel, makes the rounding of every partial sum show in 16 bits."""
    monkeypatch.setenv("CC", compiler)
    key, row, found = key.as_batch_invariant(), torch.randn(key.k).half() * 64, collections.defaultdict(set)
    is_grouped = key.op == "grouped"
    w, values = grouped_weights(key, Inputs(key, 1, CPU), 2, key.n, key.k) if is_grouped else random_weights(key, CPU)
    bias = -(values.float() @ row.float()).half()
    configs = [config for each in catalog.competitors(key, devices.describe(CPU)) for config in each.configs]
    for turn, (config, m) in enumerate(zip(configs, itertools.cycle([1, 2, 7, 16, 67]))):
        x, out, place = torch.randn(m, key.k).half(), torch.empty(m, key.n).half(), turn // 5 * 13 % m
        x[0], x[-1], x[place] = torch.nan, torch.inf, row
        operands = x, w.data, bias, *[None, torch.tensor([place // 2, m - place // 2])] * is_grouped, out
        torch.set_num_threads(1 + turn // 18)
        catalog.instances(key)[config.instance].bind(Problem(key, m), config.kbatch, operands)(*operands)
        found[catalog.order(key, config)].add(bytes(out[place].numpy()))
    assert {name: len(rows) for name, rows in found.items()} == {"cpu-1": 1, "cpu-2": 1, "cpu-4": 1}
    assert len(set.union(*found.values())) == 3


@pytest.mark.parametrize("mode", [False, True])
def test_without_a_compiler_torch_serves_and_says_so_once(mode, monkeypatch, request):
    monkeypatch.setenv("CC", "no-such-compiler")
    if mode:
        request.getfixturevalue("invariant")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in KEYS:
            (w, values), x = random_weights(key, CPU), torch.randn(11, key.k)
            assert_product(dense_gemm(x.to(w.dtype), w), x.to(w.dtype), values)
    assert ["with no-such-compiler" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    "change",
    [
        {"decode": lambda codes: codes.float().sqrt()},
        {"code_order": (0, 4, 1, 5, 2, 8, 6, 9, 7, 3)},
        {"scale_type": ScaleType("float32", 32)},
        {"scale_type": ScaleType("uint8", 8, lambda stored: stored.double() + 1), "group_sizes": (32,)},
    ],
)
def test_a_format_that_the_kernel_would_misread_is_left_to_torch(change):
    other = type("Other", (DenseKey,), {"op": "other", "format": dataclasses.replace(INT4, **change)})
    assert native.kernel(other(64, 128, group_size=32), torch.float16) is None


@needs_compiler
def test_warming_up_caches_a_kernel_which_then_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(tmp_path))
    warmup([random_weights(KEYS[0], CPU)[0]], max_m=1)
    native._library.cache_clear()
    monkeypatch.delattr(subprocess, "run")
    assert native.kernel(Int4Key(8, 128, group_size=64), torch.float16)


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs a compiler for Arm")
def test_it_compiles_to_neon():
    command = ["aarch64-linux-gnu-gcc", *native.options(KEYS[-1], "DEFAULT"), "-Wall", "-Werror", "-S", "-o", "-"]
    assembly = subprocess.check_output([*command, native.MAIN_LOOP], text=True)
    assert sum("fmla" in line and ".4s" in line for line in assembly.splitlines()) >= 16
