import subprocess

import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.fp4.format import Mxfp4Key
from gemmtune.reports.cpp_library import fallback
from gemmtune.reports.cpp_library.export import to_cpp_library
from gemmtune.reports.cpp_library.translation import to_struct
from gemmtune.tuner.dev.cpp.library import cmake
from tests.reports.cpp import documented
from tests.reports.cpp_library.sample import AMPERE, CLUSTER, DENSE, PLAIN, TABLE, entry
from tests.samples import A100, ROOT, python

pytestmark = pytest.mark.xdist_group("cpp")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([each for each in TABLE if each not in DENSE], "serves the dense operation"),
        ([entry(Mxfp4Key(64, 128, activations="fp8"), (None, CLUSTER, 1))], "no fp8"),
        ([DENSE[0], entry(PLAIN, (None, AMPERE, 1), device=A100)], "select with --device one of"),
        ([entry(PLAIN, (None, "cpu-64x128x256", 1), device=Device("cpu", "cpu", 1))], "or use --table shipped"),
        ([entry(PLAIN, (None, "triton-16x64x128-w4-s2", 1))], "only the hopper and ampere families"),
        ([entry(PLAIN, (None, 'x"); evil(', 1))], "no int4 instance of that name"),
        ([entry(PLAIN, (1, CLUSTER, 1), (None, CLUSTER, 9))], "KBatch must be from 1 to 8"),
    ],
)
def test_a_table_that_cannot_be_embedded_is_refused_by_name(entries, message):
    with pytest.raises(InputError, match=message):
        to_cpp_library(Table(entries))


EXPORT = """
from gemmtune.reports.cpp_library import fallback
from gemmtune.tuner.cli import main
fallback.KERNELS_BY_PARITY = 1, 1
main()
"""


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_in_another_process_with_an_empty_cache(exported, tmp_path):
    options = "--format", "cpp-lib", "--table", exported.with_name("table.json"), "-o", tmp_path / "again"
    python("-c", EXPORT, "export", *options, GEMMTUNE_CACHE=str(tmp_path / "cache"), CUDA_VISIBLE_DEVICES="")
    first, again = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (exported, tmp_path / "again")
    )
    assert first == again
    assert [str(path) for path in first if path.parts[0] != "src"] in (
        ["CMakeLists.txt", "include/gemmtune.h"],
        ["include/gemmtune.h", "CMakeLists.txt"],
    )


@pytest.mark.slow
def test_the_example_builds_against_an_installed_copy_and_runs(build, fake_driver, tmp_path):
    subprocess.run(["cmake", "--install", build, "--prefix", tmp_path / "prefix"], check=True)
    cmake(ROOT / "examples" / "cpp", tmp_path, CMAKE_PREFIX_PATH=tmp_path / "prefix", CUDA_DRIVER=fake_driver)
    for name, size in {"codes": 4096 * 256, "scales": 4096 * 4, "x": 8 * 512}.items():
        (tmp_path / name).write_bytes(bytes(size))
    printed = subprocess.check_output([tmp_path / "example", tmp_path, "4096", "256", "7", "8"], text=True)
    assert printed.splitlines() == [f"7 {CLUSTER} 8 0 0", f"8 {AMPERE} 4 0 0"]


NO_DRIVER = """
#include <gemmtune.h>
#include <stdio.h>
void* __wrap_dlopen(const char* name, int flags) { return (void)name, (void)flags, NULL; }
int main(void) { return puts(gemmtune_load(NULL).message) < 0; }
"""
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(engine C CXX)
add_subdirectory(${FOLDER} gemmtune)
add_executable(engine main.c)
target_compile_options(engine PRIVATE -std=c99 -Wall -Wextra -Werror -pedantic)
target_link_libraries(engine gemmtune::gemmtune -Wl,--wrap=dlopen)
add_library(guide OBJECT guide.cpp)
target_link_libraries(guide gemmtune::gemmtune)
"""


@pytest.mark.slow
def test_a_subdirectory_serves_the_guides_code_and_a_c_program_that_finds_no_driver(exported, tmp_path):
    files = {"CMakeLists.txt": PROJECT, "main.c": NO_DRIVER, "guide.cpp": "".join(documented("guides/cpp.md"))}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cmake(tmp_path, tmp_path / "build", FOLDER=exported)
    assert "libcuda.so.1 is missing" in subprocess.check_output([tmp_path / "build" / "engine"], text=True)


def test_the_fallback_takes_small_tiles_for_decode_and_large_ones_for_prefill():
    for region in fallback.regions(PLAIN, A100)[0]:
        first, last = (
            int(row.config.instance.split("-")[1].split("x")[0]) for row in (region.rows[0], region.rows[-1])
        )
        assert first <= 32 < last


class Looping:
    def count(self, n: int) -> int:
        while n:
            n -= 1


def test_a_rule_that_cannot_be_translated_is_named():
    with pytest.raises(NotImplementedError, match="while n"):
        to_struct(Looping)
