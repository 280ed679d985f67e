import pytest

from tests.db.test_store import accept
from tests.samples import entry, python

LOADED = """
import sys
try:
    {}
except SystemExit as stop:
    assert not stop.code
print()
print(*sys.modules)
"""


def modules_after(code, cwd):
    return set(python("-c", LOADED.format(code), cwd=cwd).splitlines()[-1].split())


@pytest.mark.parametrize("line", ["--help", "best 1 8192 8192", "export --format csv", "export -o table.json"])
def test_querying_does_not_import_torch(tmp_path, line):
    accept(tmp_path / "gemmtune.db", entry())
    loaded = modules_after(f"from gemmtune.tuner.cli import main; main({line.split()})", tmp_path)
    assert "typer" in loaded
    assert "torch" not in loaded


def test_serving_imports_none_of_the_tuners_libraries(tmp_path, device):
    weights = f"x = torch.randn(64, 128, device='{device}').half()"
    loaded = modules_after(
        f"import torch; from gemmtune.kernels import *; {weights}; int4_gemm(x, quantize_int4(x))", tmp_path
    )
    assert "gemmtune.kernels.dispatch.dispatcher" in loaded
    assert not loaded & {"optuna", "sqlalchemy", "pandas", "sklearn", "scipy", "typer"}
