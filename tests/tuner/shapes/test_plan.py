from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.sources import CountedShape

SMALL, LARGE = Int4Key(1024, 1024), Int4Key(8192, 8192)


def listed(tiers):
    return [[(task.key, task.ms) for task in tier] for tier in tiers]


def test_one_m_is_tuned_for_each_step_that_has_traffic():
    demands = [CountedShape(SMALL, m) for m in (1, 5, 7, 17, 23, 9000, 20000)]
    assert listed(plan.tiers(plan.cells(demands), has_budget=False)) == [[(SMALL, [1, 7, 23, 20000])]]


def test_a_shape_without_m_gets_the_ladder_and_a_list_overrides_all():
    assert [cell.problem.m for cell in plan.cells([CountedShape(SMALL)])] == list(M_BUCKETS)
    assert [cell.problem.m for cell in plan.cells([CountedShape(SMALL), CountedShape(SMALL, 99)], [2, 3])] == [2, 3]


def test_a_budget_goes_to_captured_calls_and_then_to_where_the_time_is():
    demands = [
        CountedShape(LARGE, 1, count=10),
        CountedShape(LARGE, 4096, count=1000),
        CountedShape(SMALL, 64, count=100_000),
        CountedShape(SMALL, 16, count=1, captured=True),
    ]
    tiers = plan.tiers(plan.cells(demands), has_budget=True)
    assert listed(tiers) == [[(SMALL, [16])], [(LARGE, [4096]), (SMALL, [64])], [(LARGE, [1])]]
