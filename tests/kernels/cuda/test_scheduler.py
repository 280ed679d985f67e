from hypothesis import given, settings
from hypothesis import strategies as st

from gemmtune.kernels.cuda.scheduler import MAX_HELPERS_OF_A_TILE, ClusterScheduler, StreamKScheduler, Tiles


@settings(max_examples=400)
@given(*(st.integers(1, top) for top in (40, 200, 300, 600, 16)), st.floats(0, 8))
def test_stream_k_deals_out_every_step_within_its_limits(m_blocks, n_blocks, steps, slots, kbatch, handover):
    scheduler, tiles = StreamKScheduler(kbatch, slots, handover, partial_bytes=4), Tiles(m_blocks, n_blocks, steps)
    split = scheduler.split(tiles)
    grid, tail = scheduler.grid(tiles, split), steps - split.owner_steps
    assert split.whole_tiles + split.split_tiles == m_blocks * n_blocks
    assert grid.x <= slots
    assert split.helpers() <= split.split_tiles * (kbatch - 1)
    assert split.helpers() * split.helper_steps >= split.split_tiles * tail
    for tile in range(split.split_tiles):
        first, last = tile * tail // split.helper_steps, ((tile + 1) * tail - 1) // split.helper_steps
        assert last - first < MAX_HELPERS_OF_A_TILE
        assert (split.split_tiles + tile + last + 1) * 4 <= grid.scratch_bytes <= 2 * slots * 4


def test_idle_blocks_shorten_the_last_wave():
    assert StreamKScheduler(2, 132, 0, 4).split(Tiles(1, 80, 64)).longest_steps(132) == 39
    assert StreamKScheduler(1, 132, 0, 4).split(Tiles(1, 80, 64)).longest_steps(132) == 64


@given(st.integers(1, 500), st.integers(1, 8))
def test_cluster_parts_are_never_empty_and_the_reciprocal_divides(steps, kbatch):
    split = ClusterScheduler(kbatch, one_row=False).split(Tiles(1, 1, steps))
    assert split.steps >= 1
    assert split.steps * split.kbatch + split.longer_parts == steps
    assert all(unit * split.reciprocal >> 16 == unit // split.kbatch for unit in range(1024))
