"""The library and the example on a real GPU, against `int4_gemm`."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from gemmtune.kernels import int4_gemm, pack_int4
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch.dispatcher import shipped_table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.reports import export
from gemmtune.tuner.dev.cpp.library import Library, cmake
from tests.reports.cpp_library.sample import DENSE, INT8, PLAIN, ZEROS
from tests.samples import H100, ROOT, assert_product, random_weights

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")
QWEN2_72B = [Int4Key(29696, 8192), Int4Key(8192, 29696), Int4Key(10240, 8192), Int4Key(8192, 8192)]


@pytest.fixture(autouse=True)
def _on_hopper():
    if not devices.describe(GPU).resembles(H100):
        pytest.skip("needs an H100 or an H200")


def checksum(y):
    values = y.view(torch.uint16).flatten().long()
    return values.mul_(torch.arange(1, len(values) + 1, device=GPU)).sum().item() % 2**64


def lines_of_int4_gemm(entry, folder):
    """Writes the example's inputs, and gives what it should print at the first M of each row."""
    key = entry.key
    codes = torch.randint(16, (key.n, key.k), dtype=torch.uint8, device=GPU)
    scales = (torch.rand(key.n, key.row_groups, device=GPU) / 100).half()
    x, w = torch.randn(entry.rows[-1].m_min, key.k, device=GPU).half(), pack_int4(codes, scales)
    folder.mkdir()
    for name, tensor in {"codes": codes, "scales": scales, "x": x}.items():
        tensor.cpu().numpy().tofile(folder / name)
    sums = (checksum(int4_gemm(x[: row.m_min], w)) for row in entry.rows)
    return [f"{r.m_min} {r.config.instance} {r.config.kbatch} {s} {s}" for r, s in zip(entry.rows, sums, strict=True)]


def test_the_example_gives_int4_gemms_bits_for_every_row_of_qwen2_72b_and_memcheck_is_clean(tmp_path):
    entries = [entry for entry in shipped_table() if entry.key in QWEN2_72B]
    (tmp_path / "table.json").write_text(table_file.dumps(Table(entries)))
    export(tmp_path / "library", format="cpp-lib", table=tmp_path / "table.json")
    cmake(ROOT / "examples" / "cpp", tmp_path, GEMMTUNE_FOLDER=tmp_path / "library", CMAKE_BUILD_TYPE="Release")
    expected = [lines_of_int4_gemm(entry, tmp_path / str(number)) for number, entry in enumerate(entries)]
    checker = ["compute-sanitizer", "--error-exitcode=1"] if shutil.which("compute-sanitizer") else []

    def run(number, entry):
        sizes = entry.key.n, entry.key.k, *(row.m_min for row in entry.rows)
        command = [*checker, tmp_path / "example", tmp_path / str(number), *map(str, sizes)]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(run, range(len(QWEN2_72B)), entries))
    for done, lines in zip(runs, expected, strict=True):
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr
        assert [line for line in done.stdout.splitlines() if not line.startswith("=")] == lines
        assert not checker or "ERROR SUMMARY: 0 errors" in done.stdout


def test_every_format_is_right_from_many_threads_and_streams(exported, tmp_path):
    cmake(exported, tmp_path, BUILD_SHARED_LIBS="ON")
    library = Library(tmp_path / "libgemmtune.so")

    def check(key):
        w, values = random_weights(key, GPU)
        workspace = torch.empty(library.workspace_bytes(key, 301), dtype=torch.uint8, device=GPU)
        for m in (1, 6, 17, 40, 301):
            x = torch.randn(m, key.k + -key.k % 8, device=GPU).to(w.dtype)[:, : key.k]
            bias, y = torch.randn(key.n, device=GPU).to(w.dtype), x.new_empty(m, key.n)
            library.gemm(key, (x, w.data, bias, y), workspace)
            assert_product(y, x, values, bias)
            assert torch.equal(y, dense_gemm(x, w, bias, config=library.find_config(key, m)[0]))

    def on_own_stream(key):
        with torch.cuda.stream(torch.cuda.Stream(GPU)):
            check(key)

    untuned = [replace(key, n=n, k=1280) for key in (PLAIN, ZEROS, INT8) for n in (333, 1000)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(on_own_stream, [entry.key for entry in DENSE] + untuned))

    library.call("load", torch.cuda.Stream(GPU).cuda_stream)  # The kernels that no call has needed yet.
    check(replace(PLAIN, n=5000, k=640))
