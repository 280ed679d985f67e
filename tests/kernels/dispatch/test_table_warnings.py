import warnings

import pytest
import torch

from gemmtune.kernels import Config, int4_gemm, warmup
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda.devices import environment
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import entry, random_weights

CPU = torch.device("cpu")
CALLED, OTHER = Int4Key(576, 576, group_size=64), Int4Key(64, 128)


def tuned(key):
    return Entry(environment(CPU), key, [Row(1, None, Config("cpu-64x128x256"), "")])


@pytest.fixture
def warnings_of(monkeypatch):
    def serve(entries, keys, warms_up=False):
        monkeypatch.setattr(dispatcher, "current", dispatcher.Dispatcher(Table(entries)))
        weights = [random_weights(key, CPU)[0] for key in keys]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if warms_up:
                warmup(weights, max_m=1)
            for m, w in [] if warms_up else [(m, w) for m in (1, 2, 3) for w in weights]:
                int4_gemm(torch.randn(m, w.k).half(), w)
        return [str(each.message) for each in caught]

    return serve


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize(
    ("held", "difference"),
    [
        (tuned(Int4Key(576, 576, "bf16", 64)), "has 576x576 as bf16, called as fp16"),
        (tuned(Int4Key(576, 576, "fp16", 32)), "has 576x576 as group_size=32, called as group_size=64"),
        (entry(CALLED), "has 576x576 for NVIDIA H100 80GB HBM3, called on cpu"),
        (tuned(OTHER), "has 64x128 but not 576x576"),
    ],
)
def test_a_table_that_matches_no_call_warns_once_and_names_the_difference(warnings_of, held, difference, warms_up):
    assert [difference in message for message in warnings_of([held], [CALLED], warms_up)] == [True]


@pytest.mark.parametrize("entries", [[], [tuned(OTHER)]])
def test_no_table_or_one_that_holds_some_of_the_calls_is_no_cause_to_warn(warnings_of, entries):
    assert warnings_of(entries, [CALLED, OTHER]) == []
