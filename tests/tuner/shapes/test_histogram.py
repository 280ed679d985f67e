"""Tuning a layer of experts under a skewed or a recorded routing."""

import json

import pytest
import torch

from gemmtune.kernels import Config, fused_moe, load_table, quantize_int4
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.keys.routing import PERIOD_TOKENS, Profile
from gemmtune.kernels.core.table import Table
from gemmtune.tuner.measure import workloads
from gemmtune.tuner.nightly import job_file
from gemmtune.tuner.shapes import histogram
from gemmtune.tuner.shapes.sources import read
from tests.samples import H100, entry
from tests.tuner.shapes.configs import MIXTRAL

LAYERS = [[5, 450, 100, 45], [300, 0, 200, 100]]
PROFILE = "4/625/875"


def test_the_default_routing_leaves_more_experts_idle_than_an_even_one():
    key = MoeKey(1536, 2048, experts=128, top_k=8)
    assert (key.rows(1), key.products(1), key.rows(16)) == (8, 8, 128)
    assert key.products(16) < 0.75 * 128 * (1 - (1 - 8 / 128) ** 16)


def test_the_tuners_picks_have_the_recorded_histogram():
    counts = [900, 500, 250, 250, 25, 25, 25, 25]
    key = MoeKey(128, 128, top_k=2, routing=str(Profile.of([counts])))
    assert all(len(set(picks)) == 2 for picks in key.picks)
    shares = torch.tensor(sorted(key.row_counts(PERIOD_TOKENS), reverse=True)) / (2 * PERIOD_TOKENS)
    torch.testing.assert_close(shares, torch.tensor(counts) / sum(counts), atol=0.015, rtol=0)


def test_a_rank_gets_its_share_of_the_rows_and_always_one():
    key = MoeKey(128, 128, experts=16, top_k=8, all_experts=128, routing=str(Profile.of([[1] * 16])))
    assert key.rows(1) >= 1
    assert key.rows(1024) == pytest.approx(1024, rel=0.1)


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, LAYERS)),
        json.dumps(LAYERS, indent=2),
        f"\ufeff{LAYERS[0]}\r\n\r\n{[0] * 4}{LAYERS[1]}",
    ],
)
def test_layers_are_ranked_and_then_averaged(source, text):
    assert str(histogram.read(source(text))) == PROFILE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3", "as a JSON list"),
        ("[1, -2]", ">= 0"),
        ("[1, [2]]", "as a JSON list"),
        ("[0, 0]", "counts no token"),
        ("[1, 2]\n[1, 2, 3]", "of 2 and of 3 experts"),
        ("[1, 2]", "recorded for 2 experts on a rank, not 4"),
    ],
)
def test_a_wrong_histogram_is_refused(source, tmp_path, text, message):
    (tmp_path / "routing.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read(source(MIXTRAL), fields={"routing": tmp_path / "routing.json"})


def test_a_job_finds_the_histogram_beside_itself(tmp_path):
    (tmp_path / "routing.json").write_text(json.dumps(LAYERS))
    section = 'op = "moe"\nshapes = "128x128"\nrouting = "routing.json"'
    (tmp_path / "job.toml").write_text(f'[output]\ntable = "table.json"\n[[tune]]\n{section}')
    assert {cell.problem.key.routing for cell in job_file.read(tmp_path / "job.toml").cells} == {PROFILE}


def test_a_recorded_routing_outranks_the_default():
    called, recorded = MoeKey(128, 128, experts=4), MoeKey(128, 128, routing=PROFILE)
    table = Table([entry(called), entry(recorded)])
    assert [each.key for each in table.entries_for(called, H100)] == [recorded, called]


def test_both_gemms_are_tuned_under_it_and_serve_the_layer(run, tmp_path, bound):
    (tmp_path / "routing.json").write_text(json.dumps(LAYERS))
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL | {"hidden_size": 128, "intermediate_size": 128}))
    run("tune --shapes config.json --op moe --dtype fp16 --field routing=routing.json --m 3 --trials 2 -o table.json")
    assert "rows pass" in run("verify table.json").out
    table = json.loads((tmp_path / "table.json").read_text())
    for each, kbatch in zip(table["entries"], (4, 2), strict=True):  # No fallback would choose these.
        assert each["key"]["routing"] == PROFILE
        for row in each["rows"]:
            row |= {"instance": "cpu-512x512x1024", "kbatch": kbatch}
    (tmp_path / "table.json").write_text(json.dumps(table))
    load_table("table.json")
    w13, w2 = (quantize_int4(torch.randn(4, n, 128).half()) for n in (256, 128))
    fused_moe(torch.randn(3, 128).half(), w13, w2, torch.rand(3, 2), torch.randint(4, (3, 2)))
    assert set(bound[-2:]) == {Config("cpu-512x512x1024", kbatch) for kbatch in (2, 4)}


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "fields",
    [{}, {"activation": "swigluoai", "interleaved": True}, {"projection": "down", "all_experts": 9}, {"bits": 16}],
    ids=str,
)
def test_the_tuner_accepts_a_right_result_and_no_other(device, exact, fields):
    workload = workloads.workload(MoeKey(128, 512, "bf16", experts=4, top_k=2, **fields), device, exact)
    case, config = workload.case(9), Config("cpu-64x128x256")
    case.direct(config)(workload.weights)
    assert case.error() <= 1
    case.direct(config)(workload.weights.view(4, -1).roll(1, 0).flatten())
    assert case.error() > 10
