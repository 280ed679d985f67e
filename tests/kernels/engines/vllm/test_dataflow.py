from types import MethodType

import pytest
from torch import nn

from gemmtune.kernels.engines.vllm.dataflow import sole_consumer


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(2, 2), nn.GLU(), nn.Linear(1, 2)
        self.wrapped = nn.Sequential(nn.GLU())


def with_bias_apart(self, x):
    x, _ = self.up(x)
    return self.down(self.act(x))


def scaled_in_place(self, x):
    x, _ = self.up(x)
    x[:, :1] *= 2
    return self.down(self.act(x))


def with_its_bias_added(self, x):
    x, bias = self.up(x)
    return self.down(self.act(x)) + bias


@pytest.mark.parametrize(
    ("forward", "consumer"),
    [
        (with_bias_apart, "act"),
        (lambda self, x: self.down(self.act(self.up(x))), "act"),
        (lambda self, x: self.down(self.wrapped(self.up(x))), "wrapped.0"),
        (scaled_in_place, None),
        (with_its_bias_added, None),
        (lambda self, x: self.act(self.up(x) * 2), None),
        (lambda self, x: self.act(self.up(x)[:, :2]), None),
        (lambda self, x: (self.act(y := self.up(x)), y), None),
        (lambda self, x: self.act(self.up(x)) + self.act(x), None),
        (lambda self, x: self.act(self.up(self.up(x))), None),
        (lambda self, x: self.act(self.up(x)) if len(x) else x, None),
        (lambda self, x, mode=None: self.up(x) if mode is None else self.act(self.up(x)), None),
    ],
)
def test_only_a_result_that_goes_straight_to_one_child_has_a_consumer(forward, consumer):
    module = Mlp()
    module.forward = MethodType(forward, module)  # as vLLM's transformers back end does
    assert sole_consumer(module, "up", (nn.Linear, nn.GLU)) == consumer
