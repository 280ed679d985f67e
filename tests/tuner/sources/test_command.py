import json

import pytest
import typer

from gemmtune.tuner.cli.shapes import shapes
from tests.test_imports import modules_after
from tests.tuner.sources.configs import DENSE


@pytest.fixture
def run(source, capsys):
    app = typer.Typer()
    app.command()(shapes)

    def run(content, options=""):
        app([str(source(content)), *options.split()], standalone_mode=False)
        return capsys.readouterr()

    return run


def test_json_lists_a_models_layers_without_m(run):
    listed = json.loads(run(DENSE, "--tp 2 --unfused --group-size 64 --zero-points --json").out)
    assert listed[1] == {
        **{"op": "int4", "n": 128, "k": 1024, "dtype": "bf16", "group_size": 64, "zero_points": True},
        **{"count": 8, "tp": [2], "layers": ["self_attn.k_proj", "self_attn.v_proj"]},
    }


def test_warnings_go_to_standard_error_as_one_line(run):
    printed = run("B,M,N,K\n2,7,64,128\n")
    header, row = (line.split() for line in printed.out.splitlines())
    assert dict(zip(header, row, strict=True)).items() >= {"m": "7", "n": "64", "k": "128", "count": "2"}.items()
    (warning,) = printed.err.splitlines()
    assert warning.startswith("gemmtune: warning: ")


def test_reading_a_model_does_not_import_torch(source, tmp_path):
    loaded = modules_after(f"from gemmtune.tuner.cli.shapes import shapes; shapes({str(source(DENSE))!r})", tmp_path)
    assert "gemmtune.tuner.sources.model" in loaded
    assert not loaded & {"torch", "transformers"}
