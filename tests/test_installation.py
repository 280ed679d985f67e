"""The package works from a wheel and from a git URL, away from the checkout."""

import json
import shutil
import subprocess

import pytest

from tests.samples import ROOT, python

SERVE = """
import sys, torch, gemmtune.kernels
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels import int4_gemm, load_table, quantize_int4
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.search import history
assert gemmtune.kernels.__file__.startswith(sys.argv[1])
assert history.read() and all(each.source_hash() for each in catalog.instances(Int4Key(64, 128)).values())
load_table("table.json")
x = torch.randn(128, 256, device="cuda" if torch.cuda.is_available() else "cpu").half()
w = quantize_int4(x)
torch.testing.assert_close(int4_gemm(x[:4], w).float(), x[:4].float() @ w.dequantize().float().T, atol=0.05, rtol=0.01)
"""


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_tunes_and_serves(tmp_path, kind, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("kernels", "db", "reports", "tuner"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ("-q", "--no-deps", "--no-index", "--no-build-isolation")
    if kind == "wheel":
        python("-m", "pip", "wheel", *offline, "-w", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True)
        requirement = f"git+{source.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, requirement)
    shutil.rmtree(source)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")

    def gemmtune(line):
        return python(site / "bin" / "gemmtune", *line.split(), cwd=tmp_path)

    gemmtune("tune --shape 128x256 --m 4 --trials 2")
    assert json.loads(gemmtune("best 4 128 256 --json"))["time_us"] > 0
    gemmtune("export --format json -o table.json")
    python("-c", SERVE, site, cwd=tmp_path)
