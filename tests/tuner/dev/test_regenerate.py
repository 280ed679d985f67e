"""The steps that make the shipped data, on an imaginary H100."""

import dataclasses
import functools

import numpy as np

from gemmtune.kernels.dispatch.cost import CostModel
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.dev import regenerate
from gemmtune.tuner.search import ranker
from tests.tuner.fakes import FakeWorker, modelled


def test_the_fit_finds_the_model_that_the_history_obeys(monkeypatch):
    monkeypatch.setattr(regenerate, "HISTORY_SHAPES", regenerate.HISTORY_SHAPES[::12])
    start = CostModel()
    truth = CostModel(*(value * (1.3, 0.8)[index % 2] for index, value in enumerate(dataclasses.astuple(start))))
    observations = list(regenerate.measure_history(FakeWorker(functools.partial(modelled, model=truth))))
    launches, times = ranker.launches_of(observations), [each.time_us for each in observations]

    def error(model):
        return np.abs(np.log(model.time_us(launches) / times)).mean()

    assert error(regenerate.fit_cost_model(observations)) < 0.02 < error(start)


def test_the_tables_have_only_measured_rows(monkeypatch):
    monkeypatch.setattr(regenerate, "shipped_keys", lambda: [Int4Key(4096, 4096)])
    (entry,) = regenerate.tune_tables(FakeWorker(functools.cache(modelled)))
    assert len(entry.rows) > 10
    assert all(row.timing for row in entry.rows)
