"""Predicts which configs are fast: the cost model, corrected by what has been measured."""

from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from gemmtune.db.store import Observation
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import Array, CostModel, Launches

THREADS = 4  # More would only fight the compilers for cores.


class Ranker:
    """Two sets of boosted trees learn the model's error in log time: one from history, one from the run so far."""

    def __init__(self, history: Sequence[Observation]) -> None:
        self._model = CostModel.shipped()
        self._from_history = self._from_run = None
        if history:
            launches = launches_of(history)
            log_times, cells = log_times_and_cells(history)
            weights = closeness(log_times, cells)
            errors = centred(log_times - self.prior(launches), cells, weights)
            self._from_history = self._fit(launches, errors, weights, max_iter=250, max_leaf_nodes=48)

    def learn(self, run: Sequence[Observation]) -> None:
        """Replaces what was learnt from the run."""
        self._from_run = None
        if run:
            launches = launches_of(run)
            log_times, cells = log_times_and_cells(run)
            errors = centred(log_times - self.prior(launches), cells, np.ones(len(run)))
            self._from_run = self._fit(launches, errors, None, max_iter=30, min_samples_leaf=5)

    def prior(self, launches: Launches) -> Array:
        """The log time that was expected before this run."""
        return np.log(self._model.time_us(launches)) + self._predict(self._from_history, launches)

    def correction(self, launches: Launches) -> Array:
        return self._predict(self._from_run, launches)

    def _predict(self, trees: HistGradientBoostingRegressor | None, launches: Launches) -> Array:
        if trees is None:
            return np.zeros_like(launches.m)
        with threadpool_limits(THREADS):
            return np.asarray(trees.predict(self._features(launches)))

    def _fit(
        self, launches: Launches, errors: Array, weights: Array | None, **size: int
    ) -> HistGradientBoostingRegressor:
        trees = HistGradientBoostingRegressor(early_stopping=False, random_state=0, **size)
        with threadpool_limits(THREADS):
            return trees.fit(self._features(launches), errors, weights)

    def _features(self, at: Launches) -> Array:
        time, m_blocks, steps = self._model.time_us(at), np.ceil(at.m / at.block_m), at.depth / at.block_k
        derived = [
            time,
            *self._model.limits(at) / time,
            m_blocks,
            at.m / (m_blocks * at.block_m),
            at.waves,
            at.stacked,
            at.blocks / (at.waves * at.slots),
            at.blocks / (at.stacked * at.sm_count),
            at.blocks / at.sm_count,
            steps,
            at.block_n / at.warps * at.k_slices,
            np.minimum(at.blocks, at.slots) * at.block_n * at.block_k * np.minimum(at.stages, steps),  # in flight
        ]
        return np.stack([*at, *derived], axis=1)


def launches_of(observations: Sequence[Observation]) -> Launches:
    rows = []
    for device, problem, config, _ in observations:
        instance = catalog.instances(problem.key)[config.instance]
        rows.append(Launches.row(problem, device, instance.footprint(problem, config.kbatch, device)))
    return Launches.stack(rows)


def log_times_and_cells(observations: Sequence[Observation]) -> tuple[Array, list[int]]:
    """A cell is one problem on one device."""
    numbers: dict[object, int] = {}
    cells = [numbers.setdefault((each.device, each.problem), len(numbers)) for each in observations]
    return np.log([each.time_us for each in observations]), cells


def closeness(log_times: Array, cells: list[int]) -> Array:
    """Weights that favour each cell's fast configs, since only their order matters."""
    best = np.full(max(cells) + 1, np.inf)
    np.minimum.at(best, cells, log_times)
    return np.asarray(np.maximum(np.exp(4 * (best[cells] - log_times)), 0.02))


def centred(errors: Array, cells: list[int], weights: Array) -> Array:
    """Takes out what a whole cell shares, such as the clock at the time: it changes no ranking."""
    return np.asarray(errors - (np.bincount(cells, errors * weights) / np.bincount(cells, weights))[cells])
