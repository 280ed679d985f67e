import dataclasses

import pytest

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.kernels import sweep
from tests.samples import A100, H100, KEY, L4

pytestmark = pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")
KEYS = (KEY, Int4Key(63, 96, "bf16", 32, zero_points=True), Int4Key(64, 192, "fp16", 64, zero_points=True))


@pytest.mark.parametrize(
    ("family", "device", "stride"),
    [
        ("hopper", H100, 7),
        ("ampere", A100, 5),
        ("ampere", L4, 7),
        ("ampere", Device("B200", "sm_100", 148), 9),
        ("ampere", Device("RTX 5090", "sm_120", 170), 9),
    ],
)
def test_a_sample_of_instances_compiles_without_defects(family, device, stride):
    sample = catalog.competitors(KEYS[1], device, family)[::stride]
    with catalog.compile_pool() as pool:
        cubins = list(pool.map(lambda index: sample[index].cubin(KEYS[index % 3], device), range(len(sample))))
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


@pytest.mark.parametrize("op", sweep.OPS[1:])
def test_a_sample_of_each_other_operations_instances_compiles_without_defects(op, monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda device: H100)
    stride = (
        997
        if op.startswith("moe-")
        else 97
        if op == "moe" or "fp" in op
        else 29
        if op in ("int8", "grouped", "grouped-int8")
        else 7
    )
    sample = sweep.cuda_cases(op, None, stride)
    cubins = [catalog.instances(key)[config.instance].cubin(key, H100) for key, _, config in sample]
    assert {cubin[:4] for cubin in cubins} == {b"\x7fELF"}


@pytest.mark.parametrize(
    ("name", "block_m", "defect"),
    [("hopper-128x256x128-w2x1-s4", 192, "wgmma was serialised"), ("ampere-64x256x128-w2-s2", 256, "spill")],
)
def test_an_instance_that_would_run_badly_is_rejected(name, block_m, defect):
    oversized = dataclasses.replace(catalog.instances(KEY)[name], block_m=block_m, stages=2)
    with pytest.raises(CompileError, match=defect):
        oversized.compile(KEY, H100)


@pytest.mark.gpu
def test_it_is_rejected_again_where_the_driver_has_a_cache():
    oversized = dataclasses.replace(catalog.instances(KEY)["ampere-64x256x128-w2-s2"], block_m=256)
    for _ in range(2):
        with pytest.raises(CompileError, match="spill"):
            oversized.compile(KEY, H100)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "kernel.cu"
    path.write_text('#include "instance.cuh"\nextern "C" __global__ void gemm(int* p) { *p = VALUE; }')
    return compiler.Source(path)


def test_cubins_are_cached_by_their_source_and_options(source, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(tmp_path / "cache"))
    variants = [("#define VALUE 1", "sm_80"), ("#define VALUE 2", "sm_80"), ("#define VALUE 1", "sm_89")]
    cubins = [compiler.build(source, *variant) for variant in variants]
    assert len(set(cubins)) == 3
    monkeypatch.delattr(compiler, "_run_nvrtc")
    assert [compiler.build(source, *variant) for variant in variants] == cubins


def test_a_cache_that_cannot_be_written_costs_only_time(source, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(source.path / "not a folder"))
    assert compiler.build(source, "#define VALUE 3", "sm_80").startswith(b"\x7fELF")


def test_the_source_hash_follows_code_and_not_comments(tmp_path):
    hashes = []
    for number, header in enumerate(["int a = 1;", "int  a = 1;  // one", "int a = 2;"]):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "own.cuh").write_text(header)
        (folder / "kernel.cu").write_text('#include "own.cuh"')
        hashes.append(compiler.source_hash(compiler.Source(folder / "kernel.cu")))
    assert hashes[0] == hashes[1] != hashes[2]


@pytest.mark.parametrize(
    ("arch", "target"),
    [("sm_90", "sm_90a"), ("sm_89", "sm_89"), ("sm_103", "sm_101"), ("sm_121", "sm_120"), ("sm_130", None)],
)
def test_an_unknown_architecture_gets_the_highest_of_its_major_version(arch, target, monkeypatch):
    monkeypatch.setattr(compiler, "_supported_capabilities", lambda: [75, 80, 86, 89, 90, 100, 101, 120])  # NVRTC 12.8
    assert compiler.target.__wrapped__(Device("", arch, 100)) == target
