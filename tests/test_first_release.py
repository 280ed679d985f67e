"""What the first release stored still serves. Its tables, databases and job files are tested beside their readers."""

import gzip
import json

import pytest
import torch

from gemmtune.kernels import Int4Linear, Int4Weight, Int8Weight, int4_gemm, int8_gemm
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.tuner.shapes import sources
from tests.kernels import sweep
from tests.samples import ROOT, python

DATA = ROOT / "tests" / "data"


@pytest.mark.parametrize("weights_only", [True, False])
def test_pickled_weights_give_the_results_that_they_gave(weights_only):
    saved = torch.load(DATA / "weights_v1.pt", weights_only=weights_only)
    assert (type(saved["int4"]), type(saved["int8"])) == (Int4Weight, Int8Weight)
    torch.testing.assert_close(int4_gemm(saved["x"], saved["int4"]), saved["int4_result"])
    torch.testing.assert_close(int8_gemm(saved["x"], saved["int8"]), saved["int8_result"])


def test_a_pickled_layer_gives_the_result_that_it_gave_and_can_be_saved_again():
    saved = torch.load(DATA / "layer_v1.pt", weights_only=False)
    fresh = Int4Linear(128, 8)
    fresh.load_state_dict(saved["layer"].state_dict())
    for layer in (saved["layer"], fresh, torch.compile(saved["layer"], backend="eager", fullgraph=True)):
        torch.testing.assert_close(layer(saved["x"]), saved["result"])


@pytest.mark.slow
def test_a_pickle_needs_no_import_before_it():
    script = "import sys, torch; print([type(torch.load(path, weights_only=False)[name]).__name__ for path, name in"
    script += " zip(sys.argv[1:], ['int8', 'layer'])])"
    assert python("-c", script, DATA / "weights_v1.pt", DATA / "layer_v1.pt").strip() == "['Int8Weight', 'Int4Linear']"


def test_recorded_traffic_gives_its_keys():
    assert [(each.key, each.m, each.count) for each in sources.read(DATA / "traffic_v1.csv")] == [
        (Int4Key(64, 256, "fp16", 64, zero_points=True), 4, 3),
        (Int8Key(64, 256), 5, 1),
        (GroupedKey(64, 128, experts=2), 6, 1),
        (GroupedKey(16, 256, bits=16, groups="8x128+16x256"), 7, 1),
        (BatchedKey(16, 64, batch=2, transpose_b=True), 8, 1),
        (Int4x4Key(8, 64), 9, 1),
    ]


def test_every_instance_still_exists():
    """The sweeps run all that exist."""
    released = json.loads(gzip.decompress((DATA / "instances_v1.json.gz").read_bytes()))
    for op, names in released.items():
        forms = [op, "grouped-plain"] if op == "grouped" else [op]
        assert set(names) <= {name for form in forms for name in catalog.instances(sweep.widest_key(form))}
