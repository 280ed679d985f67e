"""The steps that make the shipped data, on an imaginary H100."""

import dataclasses
import functools
import shutil
import statistics

import numpy as np
import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.dispatch import catalog, correction, cost, dispatcher, fallback
from gemmtune.kernels.dispatch.cost import CostModel
from gemmtune.tuner.dev import fitting, regenerate, shipped_keys
from gemmtune.tuner.dev.evaluate import UNSEEN_SHAPES
from gemmtune.tuner.search import history, ranker
from gemmtune.tuner.shapes import sources
from tests.samples import H100, ROOT
from tests.tuner.fakes import FakeWorker, modelled


def test_the_fit_finds_the_model_that_the_history_obeys(monkeypatch):
    monkeypatch.setattr(regenerate, "HISTORY_SHAPES", regenerate.HISTORY_SHAPES[::12])
    start = CostModel()
    truth = CostModel(*(value * (1.3, 0.8)[index % 2] for index, value in enumerate(dataclasses.astuple(start))))
    observations = list(regenerate.measure_history(FakeWorker(functools.partial(modelled, model=truth))))
    launches, times = ranker.launches_of(observations), [each.time_us for each in observations]

    def error(model):
        return np.abs(np.log(model.time_us(launches) / times)).mean()

    assert error(fitting.fit_cost_model(observations)) < 0.02 < error(start)


def test_every_key_is_in_one_part_that_can_run_in_a_few_minutes():
    parts = shipped_keys.parts().values()
    keys = [key for part in parts for key in part.keys]
    assert len(keys) == len(set(keys))
    assert all(part.seconds < 400 and catalog.competitors(part.keys[-1], H100) for part in parts)
    assert not {(key.n, key.k) for key in keys} & set(UNSEEN_SHAPES)


@pytest.mark.parametrize(("name", "op"), [("layers", "int4"), ("experts", "moe")])
def test_the_benchmarks_shapes_are_among_the_keys(name, op):
    listed = {each.key for each in sources.read(ROOT / f"examples/shapes/{name}.csv", op=op, fields={})}
    assert listed <= {key for part in shipped_keys.parts().values() for key in part.keys}


def test_a_key_that_cannot_be_tuned_leaves_the_rest_of_its_part_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(regenerate, "trained_ranker", lambda *given: ranker.Ranker([]))
    broken, sound = shipped_keys.parts()["bf16-32-zeros"].keys[:2]
    worker = FakeWorker(lambda problem, config: None if problem.key == broken else 1.0)
    assert regenerate.tune_part(shipped_keys.Part([broken, sound], [1]), worker, tmp_path / "part.json") == [broken]
    assert [entry.key for entry in table_file.read(tmp_path / "part.json")] == [sound]


@pytest.fixture
def own_data(monkeypatch, tmp_path):
    """A copy of the shipped data, with two entries and three shapes of history."""
    table, observations = Table(list(dispatcher.shipped_table())[:2]), history.read()[:2000]
    places = (
        (dispatcher, "SHIPPED_TABLE"),
        (cost, "COEFFICIENTS"),
        (correction, "WEIGHTS"),
        (history, "SHIPPED_HISTORY"),
    )
    for module, name in places:
        monkeypatch.setattr(module, name, tmp_path / shutil.copy(getattr(module, name), tmp_path))
    dispatcher.SHIPPED_TABLE.write_text(table_file.dumps(table))
    history.write(history.SHIPPED_HISTORY, observations)
    dispatcher.shipped_table.cache_clear()
    yield table
    dispatcher.shipped_table.cache_clear()
    fallback.forget()


@pytest.mark.slow
def test_a_part_goes_on_where_it_stopped_and_is_gathered_beside_the_rest(own_data, monkeypatch, tmp_path):
    monkeypatch.setattr(regenerate, "trained_ranker", lambda *given: ranker.Ranker([]))
    monkeypatch.setattr(fitting, "STEPS", 100)
    keys, path = shipped_keys.parts()["bf16-32-zeros"].keys[:2], tmp_path / "bf16-32-zeros.json"
    regenerate.tune_part(shipped_keys.Part(keys[:1], (1, 16)), FakeWorker(modelled), path)
    regenerate.tune_part(shipped_keys.Part(keys, (1, 16)), worker := FakeWorker(modelled), path)
    assert {problem.key for problem, _ in worker.screened} == {keys[1]}

    before = correction.WEIGHTS.read_text()
    regenerate.gather(tmp_path)
    assert {entry.key for entry in dispatcher.shipped_table()} == {*keys, *(entry.key for entry in own_data)}
    assert all(entry.row(16).timing for entry in dispatcher.shipped_table())
    assert correction.WEIGHTS.read_text() != before
    losses = list(fitting.replay(*correction.shipped(), history.read(history.SHIPPED_HISTORY)))
    assert statistics.mean(each.corrected for each in losses) < statistics.mean(each.uncorrected for each in losses)
