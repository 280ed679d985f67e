"""The built library, through its C interface, on a driver that records its launches."""

import ctypes
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gemmtune.kernels import Config, pack_fp4, pack_int4, pack_int8
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import MAX_SIDE, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.tuner.dev.cpp.library import Format, Library, StatusError, Weights, Workspace
from tests.reports.cpp_library.sample import CLUSTER, DENSE, DEVICE, INT8, MXFP4, NVFP4, PLAIN, ZEROS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cpp")]
INVALID, MISALIGNED, TOO_SMALL, NOT_EXPORTED, WRONG_DEVICE, DRIVER_ERROR = range(1, 7)
H100, A100, PARTITION = 1, 2, 3  # streams of the fake driver
X, W, BIAS, OUT, SCRATCH = (number << 48 for number in range(1, 6))


class Launch(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_int64 * 6), ("cubin", ctypes.c_void_p), ("argument", ctypes.c_ubyte * 256))


def gemm(library, key=PLAIN, m=20, **changes):
    values = {"x": X, "stride": key.k + -key.k % 8, "w": W, "bias": BIAS, "out": OUT, "n": key.n, "k": key.k}
    values |= {"format": Format.of(key), "scratch": SCRATCH, "bytes": 1 << 30, "stream": H100} | changes
    x, stride, w, bias, out, n, k, format, scratch, size, stream = values.values()
    library.call("gemm", x, stride, Weights(w, format), bias, out, m, n, k, Workspace(scratch, size), stream)


def spec_of(key, m, config):
    x = torch.empty(m, key.k + -key.k % 8, dtype=torch.half, device="meta")[:, : key.k]
    return catalog.instances(key)[config.instance].launch_spec(Problem(key, m), config.kbatch, [x], DEVICE)


def assert_launched(driver, spec, stream=H100):
    driver.last_launch.restype = ctypes.POINTER(Launch)
    launch = driver.last_launch().contents
    assert launch.sizes[:] == [*spec.grid[:3], spec.threads, spec.shared_bytes, stream - 1]
    assert ctypes.string_at(launch.cubin, len(spec.cubin)) == spec.cubin
    argument = spec.argument.pack([X, W, BIAS, OUT, SCRATCH], lambda *numbers: struct.pack("5q", *numbers))
    assert bytes(launch.argument[: len(argument)]) == argument


@pytest.mark.parametrize("entry", DENSE, ids=lambda entry: str(entry.key))
def test_every_boundary_gives_the_tables_config_and_pythons_launch(library, driver, entry):
    for m in sorted({m for row in entry.rows for m in (row.m_min, row.m_max or 10**7)} | set(range(1, 5000, 97))):
        assert library.find_config(entry.key, m) == (entry.row(m).config, True)
        gemm(library, entry.key, m)
        assert_launched(driver, spec_of(entry.key, m, entry.row(m).config))


@given(st.sampled_from([PLAIN, ZEROS, INT8]), st.integers(1, 9000), st.integers(1, MAX_SIDE), st.integers(3, 16384))
def test_any_other_shape_gets_a_fallback_and_pythons_launch_of_it(library, driver, key, m, n, k_tiles):
    key = replace(key, n=n, k=k_tiles * 128)
    config, is_tuned = library.find_config(key, m)
    assert is_tuned == (key in [entry.key for entry in DENSE])
    gemm(library, key, m)
    assert_launched(driver, spec_of(key, m, config))


@pytest.mark.parametrize("max_m", [0, 16, 17, 200, 4000])
def test_the_workspace_is_the_most_that_any_m_needs(library, max_m):
    needs = (spec_of(PLAIN, m, DENSE[0].row(m).config).grid.scratch_bytes for m in range(1, max_m + 1, 8))
    assert library.workspace_bytes(PLAIN, max_m) == max(needs, default=0)
    assert library.workspace_bytes(PLAIN, 10**8) >= library.workspace_bytes(PLAIN, max_m)


def test_a_call_runs_on_its_streams_device_within_that_ones_clusters(library, driver):
    gemm(library, m=1, stream=PARTITION)
    assert_launched(driver, spec_of(PLAIN, 1, Config(CLUSTER, 2)), PARTITION)
    assert driver.context_depth() == 0


def test_threads_load_each_kernel_once_and_a_loaded_library_loads_no_more(build, driver, exported, tmp_path):
    library, before = Library(shutil.copy(build / "libgemmtune.so", tmp_path)), driver.load_count()

    def serve(seed):
        m, stream = random.Random(seed).choice([17, 18, 400]), (H100, PARTITION)[seed % 2]
        gemm(library, m=m, stream=stream)
        assert_launched(driver, spec_of(PLAIN, m, DENSE[0].row(m).config), stream)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(64)))
    assert driver.load_count() - before == 2
    library.call("load", H100)
    gemm(library, INT8)
    assert driver.load_count() - before == (exported / "src" / "cubins.cpp").read_text().count("alignas")


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"x": X + 8}, MISALIGNED, "each row of x"),
        ({"stride": 8196}, MISALIGNED, "pad x_stride"),
        ({"w": W + 4}, MISALIGNED, "packed weights"),
        ({"bias": BIAS + 1}, MISALIGNED, "bias"),
        ({"out": OUT + 2}, MISALIGNED, "out must start"),
        ({"scratch": SCRATCH + 8}, MISALIGNED, "workspace"),
        ({"bytes": 100}, TOO_SMALL, "gemmtune_workspace_bytes"),
        ({"scratch": None}, TOO_SMALL, "gemmtune_workspace_bytes"),
        ({"x": None}, INVALID, "null"),
        ({"out": X + 64}, INVALID, "overlap"),
        ({"stride": 8}, INVALID, "x_stride"),
        ({"k": 8000}, INVALID, "multiple of the group size"),
        *(({"m": m}, INVALID, f"m must be from 0 to {MAX_M}") for m in (-1, MAX_M, 1 << 62)),
        *(({side: size}, INVALID, f"from 1 to {MAX_SIDE}") for side in "nk" for size in (0, MAX_SIDE + 1)),
        (
            {"format": Format(b"int4", b"bf16", 128, 0)},
            NOT_EXPORTED,
            "(int8 dtype=fp16 group_size=-1 zero_points=False)",
        ),
        ({"format": Format()}, NOT_EXPORTED, "tune a shape in this format"),
        ({"stream": A100}, WRONG_DEVICE, f"only on sm_90, having been tuned on {DEVICE.name};"),
        ({"stream": None}, DRIVER_ERROR, "no CUDA context is current"),
    ],
)
def test_a_bad_call_returns_a_status_and_launches_nothing(library, driver, changes, code, message):
    gemm(library, m=2)
    with pytest.raises(StatusError) as refusal:
        gemm(library, **changes)
    assert (refusal.value.args[0], message in refusal.value.args[1]) == (code, True), refusal.value
    gemm(library, m=0, x=None, out=None)
    assert_launched(driver, spec_of(PLAIN, 2, Config(CLUSTER, 3)))


def unpacked(key):
    groups = key.n, key.row_groups
    codes, zeros = (torch.randint(key.largest_code + 1, shape, dtype=torch.uint8) for shape in ((key.n, key.k), groups))
    return codes, torch.randn(groups).to(TORCH_DTYPES[key.dtype]), zeros if key.zero_points else None


def pack_in_python(key, codes, scales, zeros):
    return (pack_int4(codes, scales, zeros) if key.op == "int4" else pack_int8(codes, scales)).data.flatten()


@given(st.sampled_from([PLAIN, ZEROS, INT8]), st.integers(1, 200), st.integers(1, 9))
def test_the_packer_equals_pythons(library, key, n, groups):
    key = replace(key, n=n, k=groups * (key.group_size if key.group_size > 0 else 67))
    assert torch.equal(library.pack(key, *(parts := unpacked(key))), pack_in_python(key, *parts))


def fp4_in_python(key, codes, scales, tensor_scales):
    return pack_fp4(codes, scales, tensor_scales, format=key.op, dtype=TORCH_DTYPES[key.dtype]).data.flatten()


@given(st.sampled_from([MXFP4, NVFP4]), st.integers(1, 130), st.integers(1, 19), st.integers(1, 252), st.booleans())
def test_the_fp4_packer_equals_pythons(library, key, n, groups, top, has_tensor_scales):
    key = replace(key, n=n, k=groups * key.group_size)
    codes = (
        torch.randint(256, (n, groups, key.group_size // 2))
        & torch.tensor([0xFF, 0x88])[torch.randint(2, (n, groups, 1))]
    )
    scales, tensor_scales = torch.randint(top + 1 if key.op == "mxfp4" else 256, (n, groups)), None
    if key.op == "nvfp4":
        scales[scales % 128 == 127] = 0
        tensor_scales = torch.randn(n) * torch.randint(4, (n,)) if has_tensor_scales else None
    parts = codes.byte(), scales.byte(), tensor_scales
    assert torch.equal(library.pack(key, *parts), fp4_in_python(key, *parts))


@pytest.mark.parametrize(
    ("key", "scale", "tensor_scale", "message"),
    [
        (MXFP4, 255, None, "NaN"),
        (MXFP4, 253, None, "would overflow"),
        (MXFP4, 127, 1.0, "no tensor scale"),
        (NVFP4, 255, None, "NaN"),
        (NVFP4, 1, 1e-30, "tensor scale must be"),
        (NVFP4, 1, torch.nan, "tensor scale must be"),
    ],
)
def test_the_fp4_packer_refuses_what_pythons_does(library, key, scale, tensor_scale, message):
    codes, scales = (
        torch.full((key.n, size), byte).byte() for size, byte in ((key.k // 2, 0x77), (key.row_groups, scale))
    )
    for pack in (library.pack, fp4_in_python):
        with pytest.raises((StatusError, ValueError), match=message):
            pack(key, codes, scales, tensor_scale and torch.full((key.n,), tensor_scale))


@pytest.mark.parametrize(("packer", "key", "other"), [("pack", MXFP4, "pack_fp4"), ("pack_fp4", PLAIN, "pack")])
def test_each_packer_names_the_other_for_its_formats(library, packer, key, other):
    with pytest.raises(StatusError, match=f"gemmtune_{other} packs"):
        library.call(packer, Format.of(key), X, W, None, key.n, key.k, OUT, 1 << 40)


def test_a_row_that_is_one_group_counts_as_that_group_size_as_in_python(library):
    key, size = replace(ZEROS, k=32), ctypes.c_size_t()
    library.call("packed_bytes", Format(b"int4", b"bf16", -1, 1), key.n, key.k, ctypes.byref(size))
    assert size.value == key.weight_bytes()


@pytest.mark.parametrize(
    ("scale", "is_taken"), [(8188, True), (-8188, True), (8192, False), (-8192, False), (torch.nan, False)]
)
def test_the_packer_refuses_the_scales_that_pythons_does(library, scale, is_taken):
    codes, scales, _ = unpacked(key := replace(PLAIN, n=3, k=256))
    scales[2, 1] = scale
    for pack in (library.pack, pack_in_python):
        if is_taken:
            assert len(pack(key, codes, scales, None)) == key.weight_bytes()
        else:
            with pytest.raises((StatusError, ValueError), match="would overflow"):
                pack(key, codes, scales, None)


def test_the_packer_refuses_wide_codes_missing_zeros_and_a_small_buffer(library):
    codes, scales, zeros = unpacked(ZEROS)
    for parts, message in [((codes + 1, scales, zeros), "bits"), ((codes, scales, zeros + 1), "bits")]:
        with pytest.raises(StatusError, match=message):
            library.pack(ZEROS, *parts)
    with pytest.raises(StatusError, match="zeros must be given"):
        library.pack(ZEROS, codes, scales, None)
    with pytest.raises(StatusError, match="too small"):
        library.call("pack", Format.of(ZEROS), codes, scales, zeros, ZEROS.n, ZEROS.k, OUT, ZEROS.weight_bytes() - 1)
