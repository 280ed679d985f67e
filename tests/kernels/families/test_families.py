import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gemmtune.kernels import Config, int4_gemm
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.kernels import sweep
from tests.samples import KEY, ROOT, assert_product, random_weights

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
MEMCHECKS = 4  # processes, since the checker spends most of its time on the host


def on_gpu(family, op="int4"):
    if family not in catalog.families(KEY, describe(GPU)):
        pytest.skip(f"this GPU does not run the {family} family")
    return sweep.instances_of(op, family, GPU)


@pytest.mark.parametrize("op", [op for op in sweep.OPS if not op.endswith("fp8") and not op.startswith("moe-")])
def test_cpu_instances_match_float64(op):
    instances = sweep.instances_of(op, "torch" if op == "batched" else "cpu", CPU)
    sample = (instances * 8)[:8] if op == "batched" else instances[::2]
    assert sweep.check_all([sweep.draw(op, each, seed, size=1) for seed, each in enumerate(sample)], CPU) >= 8


def test_the_cpu_family_really_splits_k():
    w, _ = random_weights(Int4Key(512, 4096), CPU)
    x = torch.randn(64, 4096).half()
    whole, split = (int4_gemm(x, w, config=Config("cpu-64x512x256", kbatch)) for kbatch in (1, 4))
    assert not torch.equal(whole, split)
    torch.testing.assert_close(whole, split)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "seeds"),
    [
        ("int4", 2),
        ("int8", 1),
        ("mxfp4", 1),
        ("nvfp4", 1),
        ("int4-fp8", 1),
        ("mxfp4-fp8", 1),
        ("grouped", 2),
        ("grouped-mxfp4", 1),
        ("grouped-nvfp4", 1),
        ("grouped-int8", 1),
        ("grouped-plain", 2),
        *((op, 1) for op in sweep.OPS if op.startswith("moe")),
        ("batched", 4),
        ("int4x4", 2),
    ],
)
def test_every_cuda_instance_matches_float64(op, seeds):
    assert sweep.check_all(sweep.cuda_cases(op, GPU, seeds=seeds), GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["int4", "nvfp4", "int4-fp8", "grouped", "moe", "moe-down"])
def test_every_serial_and_cublas_instance_matches_float64(op):
    if not (cases := sweep.special_cases(op, GPU)):
        pytest.skip("this GPU runs none")
    assert sweep.check_all(cases, GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["int4", "mxfp4", "nvfp4", "grouped-mxfp4", "grouped-nvfp4"])
def test_every_triton_instance_matches_float64(op):
    assert sweep.check_all([sweep.draw(op, each, seed) for seed, each in enumerate(on_gpu("triton", op))], GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hopper", "ampere"])
def test_persistent_grids_are_right_when_whole_waves_precede_split_tiles(family):
    key, device, cases = Int4Key(9000, 16416, "bf16", 32), describe(GPU), []
    for instance in on_gpu(family)[::2]:
        for m in range(instance.block_m - 3, 16 * instance.block_m, instance.block_m):
            footprint = instance.footprint(Problem(key, m), 8, device)
            if footprint.tiles > 1 and footprint.parts > 1:
                cases.append((key, m, Config(instance.name, 8)))
                break
    assert sweep.check_all(cases, GPU) >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hopper", "ampere", "triton"])
def test_outputs_may_pass_two_to_the_31_elements(family):
    key, m = Int4Key(29696, 128), 72400
    if torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GB of GPU memory")
    w, values = random_weights(key, GPU)
    x = torch.randn(m, key.k, device=GPU).half()
    large = [each for each in on_gpu(family) if each.block_m == 128]
    for instance in (large[0], large[-1]):
        y = int4_gemm(x, w, out=x.new_full((m, key.n), torch.nan), config=Config(instance.name))
        for rows in (slice(0, 100), slice(-300, None)):
            assert_product(y[rows], x[rows], values)
        del y


@pytest.mark.gpu
def test_memcheck_finds_nothing():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    checker = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    checker += ["--kernel-name=kne=gemm", "--kernel-name=kns=gemmtune_"]
    script = [sys.executable, "-m", "tests.kernels.sweep", str(GPU), "9"]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor has its own bounds

    def check(ops):
        command = [*checker, *script, *ops]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(MEMCHECKS) as pool:
        runs = list(pool.map(check, (sweep.OPS[first::MEMCHECKS] for first in range(MEMCHECKS))))
    failed = (each for each in runs if "cases pass" not in each.stdout or "ERROR SUMMARY: 0 errors" not in each.stdout)
    assert not (reports := [each.stdout + each.stderr for each in failed]), "\n".join(reports)
