import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gemmtune.kernels import Config, load_table, set_batch_invariant
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.kernels.families.nvrtc import NvrtcInstance
from gemmtune.tuner.cli import main
from gemmtune.tuner.tuning import progress
from tests.kernels.emulator import Emulator

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# pytest puts the repository's root on the path, where transformers would take our folder for Hugging Face's `kernels`.
# So that package counts as absent, and transformers is told not to ask for it.
sys.modules["kernels"] = None
os.environ["USE_HUB_KERNELS"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and torch.version.cuda):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_compile_cache(tmp_path_factory):
    os.environ.setdefault("GEMMTUNE_CACHE", str(tmp_path_factory.mktemp("cubins")))


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.delenv("GEMMTUNE_TABLE", raising=False)
    monkeypatch.setattr(progress, "MAX_SILENCE_S", 3600)  # Or a loaded machine would add lines to what is printed.
    monkeypatch.delenv("GEMMTUNE_BATCH_INVARIANT", raising=False)
    set_batch_invariant(None)
    load_table(None)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def _emulator(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulated(_emulator, monkeypatch):
    """The CPU passes for an sm_90 GPU."""
    _emulator.install(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def hopper(request):
    """The emulator, and a real one."""
    if request.param == "cpu":
        request.getfixturevalue("emulated")
    if devices.describe(device := torch.device(request.param)).arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.fixture
def bound(monkeypatch):
    """The configs that calls have been planned with."""
    configs = []

    def note(kind):
        def bind(self, problem, kbatch, operands, bind=kind.bind):
            launch = bind(self, problem, kbatch, operands)
            configs.append(Config(self.name, kbatch))
            return launch

        monkeypatch.setattr(kind, "bind", bind)

    note(CpuInstance)
    note(NvrtcInstance)
    return configs


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a gemmtune command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed

    return run


@pytest.fixture
def declarations(monkeypatch):
    """Forgets the @tunable kernels that a test declares or loads."""
    from gemmtune.kernels.core.keys import registry
    from gemmtune.kernels.dispatch import catalog
    from gemmtune.kernels.ops.tunable import declaration, loading

    # Workers inherit the path, and one that imports vLLM would take our folder for Hugging Face's `kernels`.
    monkeypatch.setattr(sys, "path", [each for each in sys.path if Path(each).resolve() != Path(__file__).parents[1]])

    def forget():
        for each in (registry.DECLARED, declaration.DECLARATIONS, loading.ORIGINS):
            each.clear()
        registry.field_types.cache_clear()
        catalog.forget()

    yield forget
    forget()
