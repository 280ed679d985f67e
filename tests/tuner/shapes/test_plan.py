import numpy as np
import pytest
import torch

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.presets import parse_ms
from gemmtune.tuner.shapes.request import Request
from gemmtune.tuner.shapes.sources import CountedShape

SMALL, LARGE = Int4Key(1024, 1024), Int4Key(8192, 8192)


def listed(tiers):
    return [[(task.key, task.ms) for task in tier] for tier in tiers]


def test_one_m_is_tuned_for_each_bucket_that_has_traffic():
    shapes = [CountedShape(SMALL, m) for m in (1, 5, 7, 17, 23, 9000, 20000)]
    assert listed(plan.tiers(plan.cells(shapes), has_budget=False)) == [[(SMALL, [1, 7, 23, 9000, 20000])]]


def test_a_shape_without_m_gets_every_bucket_and_a_list_overrides_all():
    assert [cell.problem.m for cell in plan.cells([CountedShape(SMALL)])] == list(M_BUCKETS)
    assert [cell.problem.m for cell in plan.cells([CountedShape(SMALL), CountedShape(SMALL, 99)], [2, 3])] == [2, 3]


def test_a_budget_goes_to_captured_calls_and_then_to_where_the_time_is():
    shapes = [
        CountedShape(LARGE, 1, count=10),
        CountedShape(LARGE, 4096, count=1000),
        CountedShape(SMALL, 64, count=100_000),
        CountedShape(SMALL, 16, count=1, captured=True),
    ]
    tiers = plan.tiers(plan.cells(shapes), has_budget=True)
    assert listed(tiers) == [[(SMALL, [16])], [(LARGE, [4096]), (SMALL, [64])], [(LARGE, [1])]]


@pytest.mark.parametrize(("top_k", "top"), [(3, 3 * 8192), (0, 2 * 8192)])
def test_experts_are_tuned_up_to_the_rows_of_the_largest_batch(top_k, top):
    assert plan.cells([CountedShape(GroupedKey(256, 256, experts=8), top_k=top_k)])[-1].problem.m == top


def test_a_range_takes_the_buckets_above_8192():
    assert parse_ms("8192-11000") == [8192, 9216, 10240, 11000]


@pytest.mark.parametrize("m", [4, np.int64(4), np.array([4, 4]), torch.tensor(4), range(4, 5), "4"])
@pytest.mark.parametrize("shapes", [(64, 128), [np.array([64, 128])], np.array([[64, 128]]), "64x128"])
def test_sizes_are_whatever_python_users_pass(shapes, m):
    (cell,) = Request(shapes=shapes, m=m, fields={"dtype": torch.bfloat16}).cells()
    assert cell.problem == Problem(Int4Key(64, 128, "bf16"), 4)
    assert type(cell.problem.m) is type(cell.problem.key.n) is int


@pytest.mark.parametrize(
    ("shapes", "m", "cause"), [((1, 2, 3), 1, "a shape is"), (64, 1, "a shape is"), ("64x128", 1.5, "M must be")]
)
def test_other_sizes_are_refused(shapes, m, cause):
    with pytest.raises(InputError, match=cause):
        Request(shapes=shapes, m=m).cells()
