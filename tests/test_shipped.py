"""The shipped data fits today's kernels. If not: python -m gemmtune.tuner.dev.regenerate"""

from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.dispatcher import Dispatcher, shipped_table
from gemmtune.tuner.dev import shipped_keys
from gemmtune.tuner.search import history
from tests.samples import H100, H200


def test_the_tables_cover_every_part_and_are_measured_wherever_their_part_says():
    wanted = {key: part.ms for part in shipped_keys.parts().values() for key in part.keys}
    assert {entry.key for entry in shipped_table()} == wanted.keys()
    assert all(entry.row(m).timing for entry in shipped_table() for m in wanted[entry.key])


def test_every_shipped_row_is_current_and_served_by_default():
    for entry in shipped_table():
        for row in entry.rows:
            assert row.source == catalog.instances(entry.key)[row.config.instance].source_hash()
            for device in (H100, H200):
                assert Dispatcher().resolve(Problem(entry.key, row.m_min), device) == row.config


def test_the_history_names_only_instances_that_exist():
    named = {(each.problem.key, each.config.instance) for each in history.read()}
    assert len(named) > 100
    assert [name for key, name in named if name not in catalog.instances(key)] == []
