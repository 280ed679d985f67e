import torch

from gemmtune.kernels import Config
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda.devices import environment
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.measure.verification import verify

CPU = torch.device("cpu")


def test_verifying_a_table_leaves_the_one_that_the_process_serves_from_alone(bound):
    rows = [Row(1, 2, Config("cpu-64x128x256", 2), ""), Row(3, None, Config("cpu-512x256x512"), "")]
    serving, faults = dispatcher.current, []
    for verdict in verify(Table([Entry(environment(CPU), Int4Key(8, 128), rows)]), CPU):
        assert dispatcher.current is serving
        faults.append(verdict.fault)
    assert faults == [None, None]
    assert set(bound) == {row.config for row in rows}
    assert serving.plans == {}
