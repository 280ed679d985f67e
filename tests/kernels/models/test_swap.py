import pytest
import torch
from torch import nn

from gemmtune.kernels import Int4Linear, swap_linears
from gemmtune.kernels.core.errors import InputError


def model(down_k=128):
    block = nn.ModuleDict({"gate": nn.Linear(128, 8), "up_gate": nn.Linear(128, 8), "down": nn.Linear(down_k, 8)})
    return nn.ModuleDict({"mlp": block, "lm_head": nn.Linear(128, 8)}).half()


def swapped(of):
    return [name for name, each in of.named_modules() if isinstance(each, Int4Linear)]


@pytest.mark.parametrize(
    ("skip", "names"),
    [
        (None, ["mlp.gate", "mlp.up_gate", "mlp.down"]),
        ((), ["mlp.gate", "mlp.up_gate", "mlp.down", "lm_head"]),
        (["gate", "lm_head"], ["mlp.up_gate", "mlp.down"]),
        ("mlp.*", ["lm_head"]),
    ],
)
def test_skip_matches_whole_parts_at_the_end_of_a_name(skip, names):
    assert swap_linears(net := model(), skip=skip) == names == swapped(net)


def test_the_options_and_the_mode_reach_each_layer():
    swap_linears(net := model().eval(), 32, zero_points=True)
    assert (net.mlp.up_gate.weight.group_size, net.mlp.up_gate.weight.zero_points) == (32, True)
    assert not net.mlp.up_gate.training


def test_a_layer_with_two_names_stays_one_layer():
    net = nn.Sequential(shared := nn.Linear(128, 128).half(), shared)
    assert swap_linears(net) == ["0", "1"]
    assert net[0] is net[1]


def test_layers_whose_parent_reads_their_weights_are_left():
    encoder = nn.TransformerEncoderLayer(128, 2, 128, batch_first=True)
    net = nn.Sequential(encoder, nn.Linear(128, 8)).half().eval()
    assert swap_linears(net) == ["1"]
    with torch.no_grad():
        assert net(torch.randn(1, 2, 128).half()).isfinite().all()


@pytest.mark.parametrize(
    ("net", "options", "cause"),
    [
        (model(down_k=96), {}, "mlp.down: K=96 is not a multiple of group size 128; use group size 32"),
        (model().float(), {}, "mlp.gate: weight must be float16 or bfloat16"),
        (model(), {"skip": "head"}, "matches no nn.Linear"),
        (model(), {"skip": "*"}, "no nn.Linear layer left"),
        (nn.Linear(128, 8).half(), {}, "use Int4Linear.from_linear"),
    ],
)
def test_a_refusal_names_the_cause_and_swaps_nothing(net, options, cause):
    with pytest.raises(InputError, match=cause):
        swap_linears(net, **options)
    assert not swapped(net)
