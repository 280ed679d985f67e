from hypothesis import given, settings
from hypothesis import strategies as st

from gemmtune.kernels.cuda.schedule import MAX_HELPERS_OF_A_TILE, ClusterSchedule, StreamSchedule


@settings(max_examples=400)
@given(*(st.integers(1, top) for top in (40, 200, 300, 600, 16)), st.floats(0, 8))
def test_stream_k_deals_out_every_step_within_its_limits(m_blocks, n_blocks, steps, slots, kbatch, handover):
    plan = StreamSchedule.plan(m_blocks, n_blocks, steps, slots, kbatch, handover)
    tail = steps - plan.owner_steps
    assert plan.whole_tiles + plan.split_tiles == m_blocks * n_blocks
    assert plan.blocks(slots) <= slots
    assert plan.helpers <= plan.split_tiles * (kbatch - 1)
    assert plan.helpers * plan.helper_steps >= plan.split_tiles * tail
    for tile in range(plan.split_tiles):
        first, last = tile * tail // plan.helper_steps, ((tile + 1) * tail - 1) // plan.helper_steps
        assert last - first < MAX_HELPERS_OF_A_TILE
        assert (plan.split_tiles + tile + last + 1) * 4 <= plan.scratch_bytes(1, 0) <= 2 * slots * 4


def test_idle_blocks_shorten_the_last_wave():
    assert StreamSchedule.plan(1, 80, 64, 132, 2, handover=0).longest_steps(132) == 39
    assert StreamSchedule.plan(1, 80, 64, 132, 1, handover=0).longest_steps(132) == 64


@given(st.integers(1, 500), st.integers(1, 8))
def test_cluster_parts_are_never_empty_and_the_reciprocal_divides(steps, kbatch):
    plan = ClusterSchedule.plan(1, steps, kbatch)
    assert plan.steps >= 1
    assert plan.steps * plan.kbatch + plan.longer_parts == steps
    assert all(unit * plan.reciprocal >> 16 == unit // plan.kbatch for unit in range(1024))
