"""How the worker checks and times anyone's kernel."""

import pytest
import torch

from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.tuner.measure.local import LocalWorker
from tests.kernels.ops.tunable.kernels import declare

pytestmark = pytest.mark.usefixtures("declarations")


def unwritten(x, w):
    out = x.new_empty(len(x), len(w))
    out[1:] = x[1:] @ w.T
    return out


def clobbering(x, w):
    result = x @ w.T
    x.zero_()
    return result


WAYS = {
    "clobbering": (clobbering, None),
    "right": (lambda x, w: x @ w.T, None),
    "unwritten": (unwritten, "wrong result: inf"),
    "short": (lambda x, w: x[:, 1:] @ w[:, 1:].T, "wrong result"),
    "transposed": (lambda x, w: w @ x.T, "it returns [8, 3], where its reference returns [3, 8]"),
    "nothing": (lambda x, w: None, "it returns NoneType"),
    "raising": (lambda x, w: {}["tile"], "KeyError: 'tile'"),
}


def measure(stage, device, ways, **changes):
    declare(lambda x, w, *, way: ways[way](x, w), name="ways", space={"way": list(ways)}, **changes)
    with LocalWorker(device) as worker:
        problem = Problem(make_key("ways", {"n": 8, "k": 64}), 3)
        return getattr(worker, stage)(problem, [Config(f"way={way}") for way in ways])


def test_each_fault_is_recorded_against_its_own_config(device):
    found = measure("race", device, {name: way for name, (way, _) in WAYS.items()})
    for result, (_, failure) in zip(found, WAYS.values(), strict=True):
        assert result.failure.startswith(failure) if failure else result.time_us > 0


@pytest.mark.parametrize(("tolerance", "passes"), [(None, False), (0.2, True), (lambda: 0.2, True)])
def test_a_kernel_may_declare_its_tolerance(device, tolerance, passes):
    (result,) = measure("screen", device, {"rough": lambda x, w: x @ w.T * 1.1}, tolerance=tolerance)
    assert (result.failure is None) == passes


@pytest.mark.parametrize(("deterministic", "failure"), [(True, "equal calls give different bits"), (False, None)])
def test_equal_calls_need_equal_bits_unless_declared_otherwise(device, deterministic, failure):
    ways = {"atomic": lambda x, w: x @ w.T + torch.rand(1, device=device) / 1000}
    assert measure("audit", device, ways, deterministic=deterministic)[0].failure == failure


def test_the_kernel_gets_repacked_weights_and_the_reference_plain_ones(device):
    changes = {"repack": lambda x, w: (x, w.T.contiguous()), "sizes": lambda x, w: (len(x), *w.T.shape)}
    assert measure("screen", device, {"packed": lambda x, w: x @ w}, **changes)[0].failure is None


def test_a_config_that_does_not_compile_is_never_run(device):
    ways = {"good": lambda x, w: x @ w.T, "bad": lambda x, w: pytest.exit("it ran")}
    found = measure("screen", device, ways, compile=lambda config, n, k: {"good": 1}[config["way"]])
    assert [each.failure for each in found] == [None, "KeyError: 'bad'"]


@pytest.mark.gpu
def test_timed_calls_walk_through_copies_of_the_weights():
    seen = []
    measure(
        "screen", torch.device("cuda:0"), {"seen": lambda x, w: seen.append((x.data_ptr(), w.data_ptr())) or x @ w.T}
    )
    activations, weights = map(set, zip(*seen[1:], strict=True))
    assert (len(activations), len(weights)) == (1, len(seen) - 1)
