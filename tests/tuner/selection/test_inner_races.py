from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Timing
from gemmtune.tuner.selection.inner_races import inner_winners
from gemmtune.tuner.selection.race import Winner

HOLDER, RIVAL = Config("holder"), Config("rival")


def raced(rival_us, winner, required=()):
    """The M that get a race, where the holder takes 100 us at every M."""

    def won(m, config):
        return Winner(m, config, Timing(m, 1, 1, 1, 1, 1), is_incumbent=False)

    forecast = {m: {HOLDER: 100, RIVAL: us} for m, us in rival_us.items()}
    return [each.m for each in inner_winners(won(100, HOLDER), 10, forecast, required, lambda m, *_: won(m, winner))]


def test_a_rival_races_at_the_largest_m_where_it_promises_a_gain():
    assert raced({80: 99, 60: 95, 40: 90, 10: 50}, winner=RIVAL) == [60]


def test_a_rival_that_lost_races_again_only_if_it_promises_more():
    assert raced({80: 95, 60: 95, 40: 90}, winner=HOLDER) == [80, 40]


def test_a_required_m_is_raced_whatever_the_forecast():
    assert raced({}, winner=HOLDER, required=[5, 50, 100]) == [50]
