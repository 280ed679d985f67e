import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.cuda import compiler
from gemmtune.reports import export
from gemmtune.reports.cpp_library import fallback
from gemmtune.tuner.dev.cpp.library import Library, cmake, cuda_root
from tests.reports.cpp_library.sample import TABLE


@pytest.fixture(scope="session", autouse=True)
def _tools():
    if not (shutil.which("cmake") and shutil.which("g++") and compiler.version()):
        pytest.skip("needs CMake, g++ and NVRTC")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """With one kernel of each parity in the fallbacks, which keeps compiling short."""
    folder = tmp_path_factory.mktemp("cpp")
    (folder / "table.json").write_text(table_file.dumps(TABLE))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "KERNELS_BY_PARITY", (1, 1))
        export(folder / "library", format="cpp-lib", table=folder / "table.json")
    return folder / "library"


@pytest.fixture(scope="session")
def fake_driver(exported):
    source, built = Path(__file__).with_name("fake_driver.cpp"), exported.with_name("libfake.so")
    subprocess.run(["g++", "-shared", "-fPIC", f"-I{cuda_root()}/include", source, "-o", built], check=True)
    return built


@pytest.fixture(scope="session")
def build(exported, fake_driver):
    """A shared library that opens the fake driver."""
    flags = {"CMAKE_SHARED_LINKER_FLAGS": "-Wl,--wrap=dlopen", "CMAKE_CXX_STANDARD_LIBRARIES": fake_driver}
    cmake(exported, exported.with_name("build"), BUILD_SHARED_LIBS="ON", **flags)
    return exported.with_name("build")


@pytest.fixture(scope="session")
def library(build):
    return Library(build / "libgemmtune.so")


@pytest.fixture(scope="session")
def driver(fake_driver):
    return ctypes.CDLL(str(fake_driver))
