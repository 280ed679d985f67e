"""The native kernels, on each instruction set that this machine has."""

import itertools
import shutil
import subprocess
import warnings

import pytest
import torch

from gemmtune.kernels import Config, warmup
from gemmtune.kernels.families.cpu import native
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from tests.kernels import sweep
from tests.samples import assert_product, random_weights

CPU = torch.device("cpu")
KEYS = [
    Int4Key(200, 2432),
    Int4Key(70, 1216, "bf16", 64, zero_points=True),
    Int4Key(131, 416, "fp16", 32, zero_points=True),
    Int8Key(70, 1201, "bf16"),
    Int8Key(5, 672, "fp16", 32),
]
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def _built_afresh():
    caches = native.kernel, native._library, native._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@needs_compiler
@pytest.mark.parametrize("capability", ["AVX512", "AVX2", "DEFAULT"])
def test_each_instruction_set_matches_float64(capability, monkeypatch):
    if capability not in ("DEFAULT", own := torch.backends.cpu.get_cpu_capability()) and own != "AVX512":
        pytest.skip(f"this CPU lacks {capability}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    configs = itertools.cycle([Config("cpu-64x128x256", 3), Config("cpu-512x256x1024"), Config("cpu-64x512x512", 2)])
    for key, m in itertools.product(KEYS, (1, 5, 8, 69)):
        assert native.kernel(key)
        sweep.check(key, m, next(configs), CPU)


@needs_compiler
def test_a_rows_bits_depend_on_neither_its_batch_nor_the_threads():
    (w, _), x, threads = random_weights(KEYS[0], CPU), torch.randn(23, KEYS[0].k).half(), torch.get_num_threads()
    config = Config("cpu-64x128x512", 2)
    alone = torch.stack([dense_gemm(row, w, config=config) for row in x])
    torch.set_num_threads(3)
    try:
        assert torch.equal(dense_gemm(x, w, config=config), alone)
    finally:
        torch.set_num_threads(threads)


def test_without_a_compiler_torch_serves_and_says_so_once(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for key in KEYS:
            (w, values), x = random_weights(key, CPU), torch.randn(3, key.k)
            assert_product(dense_gemm(x.to(w.dtype), w), x.to(w.dtype), values)
    assert ["with no-such-compiler" in str(each.message) for each in caught] == [True]


@needs_compiler
def test_warming_up_caches_a_kernel_which_then_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(tmp_path))
    warmup([random_weights(KEYS[0], CPU)[0]], max_m=1)
    native._library.cache_clear()
    monkeypatch.delattr(subprocess, "run")
    assert native.kernel(Int4Key(8, 128, "bf16"))


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs a compiler for Arm")
def test_it_compiles_to_neon():
    command = ["aarch64-linux-gnu-gcc", *native.options(KEYS[2], "DEFAULT"), "-Wall", "-Werror", "-S", "-o", "-"]
    assembly = subprocess.check_output([*command, native.SOURCE], text=True)
    assert sum("fmla" in line and ".4s" in line for line in assembly.splitlines()) >= 24
