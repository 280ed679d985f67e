import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmtune.kernels.core.problem import Config, ceil_div
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.tuner.selection import ranges
from gemmtune.tuner.selection.race import Winner
from tests.samples import KEY, LARGE, SMALL, environment
from tests.tuner.fakes import FakeWorker


def winner(m, config):
    return Winner(m, config, Timing(m, 1, 1, 1, 1, 1), is_incumbent=False)


@pytest.mark.parametrize(("large_us", "boundary"), [(64.5, 1024), (66.5, 1056), (70.5, 1120), (71.9, 1136)])
def test_a_boundary_sits_where_the_times_cross(large_us, boundary):
    worker = FakeWorker(lambda problem, config: (ceil_div(problem.m, 16) if config == SMALL else large_us) ** 8)
    rows = ranges.winners_rows(KEY, [winner(1024, SMALL), winner(1152, LARGE)], worker, None)
    assert [(row.m_min, row.m_max) for row in rows] == [(961, boundary), (boundary + 1, 1152)]


def test_a_lone_m_covers_only_its_own_step():
    rows = ranges.winners_rows(KEY, [winner(1, SMALL), winner(100, LARGE), winner(9000, LARGE)], None, None)
    assert [(row.m_min, row.m_max) for row in rows] == [(1, 1), (97, 100), (8193, None)]


@given(st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0, 20), st.sampled_from("abc")), max_size=8))
def test_the_last_layer_over_an_m_decides_it(spans):
    layer = [Row(start, None if size is None else start + size, Config(name), "") for start, size, name in spans]
    entry = Entry(environment(), KEY, ranges.overlay([Row(1, None, Config("base"), "")], layer))
    for m in range(1, 70):
        over = [row.config for row in layer if row.m_min <= m <= (row.m_max or m)]
        assert entry.row(m).config == (over[-1] if over else Config("base"))
    assert all(a.config != b.config for a, b in zip(entry.rows, entry.rows[1:], strict=False))
