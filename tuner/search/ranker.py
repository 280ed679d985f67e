"""Predicts which configs are fast: a first guess, corrected by what has been measured."""

import heapq
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from gemmtune.db.store import Observation
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import Array, Launches
from gemmtune.tuner.search.features import Candidates, features

TREES = 32
NEAREST = 2
THREADS = 4  # More would only fight the compilers for cores.
MAX_ERROR = 1.0  # in log time. How slow the slow configs are is not worth learning.


class Forest:
    """Randomised trees that learn the error of a guess, in log time."""

    def __init__(self, known: pd.DataFrame, errors: Array, weights: Array | None, leaf: int) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # It takes seconds, which a worker can spend compiling.

        self._columns = known.columns[known.fillna(0).ne(known.fillna(0).iloc[0]).any()].union(["guess_us"])
        threads = THREADS if len(known) > 2000 else 1
        forest = ExtraTreesRegressor(TREES, min_samples_leaf=leaf, max_features=0.5, n_jobs=threads, random_state=0)
        self._trees = forest.fit(self._matrix(known), np.minimum(errors, MAX_ERROR), weights).estimators_

    def predict(self, frame: pd.DataFrame) -> tuple[Array, Array]:
        """The trees' mean, and their spread."""
        matrix = self._matrix(frame)
        votes = np.stack([tree.predict(matrix, check_input=False) for tree in self._trees])
        return votes.mean(axis=0), votes.std(axis=0)

    def _matrix(self, frame: pd.DataFrame) -> Array:
        """The trees cut each range at random, and sizes differ by factors, so the scale is a logarithm's."""
        values = frame.reindex(columns=self._columns).fillna(0).to_numpy(np.float32)
        return np.ascontiguousarray(np.arcsinh(values * 1024))


class Ranker:
    """What is known before a key is searched: from history, and from the keys that this run has finished."""

    def __init__(self, history: Sequence[Observation]) -> None:
        self._known = {(each.device, each.problem.key.op) for each in history}
        self._forest = None
        self.lessons: list[pd.DataFrame] = []  # the features of each finished key's trials, with their `error`
        # The fastest config of each problem, in history or in this run.
        self.winners = {each.problem: each.config for each in sorted(history, key=lambda each: -each.time_us)}
        if history:
            frame, log_times, cells = _tabulate(history)
            weights = closeness(log_times, cells)
            errors = centred(log_times - np.log(frame["guess_us"].to_numpy()), cells, weights)
            self._forest = Forest(frame, errors, weights if frame["has_footprint"].all() else None, leaf=3)

    def knows(self, key: Key, device: Device) -> bool:
        """Whether history has this operation on this kind of device."""
        return any(op == key.op and device.resembles(other) for other, op in self._known)

    def nearest_winners(self, problem: Problem[Key]) -> list[Config]:
        winners = self.winners.copy()  # Another worker's thread may add to them.
        return [winners[each] for each in heapq.nsmallest(NEAREST, winners, lambda each: _distance(each, problem))]

    def prior(self, frame: pd.DataFrame) -> Array:
        """The log time that is expected for each row of features."""
        guess = np.log(frame["guess_us"].to_numpy())
        return np.asarray(guess + self._forest.predict(frame)[0] if self._forest else guess)

    def rank(self, candidates: Candidates) -> list[Config]:
        configs = list(candidates.footprints)
        return [configs[index] for index in np.argsort(self.prior(features([candidates])), kind="stable")]


def _distance(one: Problem[Key], other: Problem[Key]) -> float:
    sizes = ((one.m, other.m), (one.key.n, other.key.n), (one.key.k, other.key.k))
    return sum(abs(math.log(a / b)) for a, b in sizes) + (one.key.settings != other.key.settings)


def _tabulate(history: Sequence[Observation]) -> tuple[pd.DataFrame, Array, list[int]]:
    """A config that was measured several times in a cell counts once, with its least time."""
    times: dict[tuple[Device, Problem[Key]], dict[Config, float]] = {}
    for device, problem, config, time_us in history:
        cell = times.setdefault((device, problem), {})
        cell[config] = min(time_us, cell.get(config, time_us))
    frame = features([Candidates.of(device, problem, list(cell)) for (device, problem), cell in times.items()])
    cells = [number for number, cell in enumerate(times.values()) for _ in cell]
    return frame, np.log([time_us for cell in times.values() for time_us in cell.values()]), cells


def launches_of(observations: Sequence[Observation]) -> Launches:
    rows = []
    for device, problem, config, _ in observations:
        footprint = catalog.instances(problem.key)[config.instance].footprint(problem, config.kbatch, device)
        assert footprint is not None
        rows.append(Launches.row(problem, device, footprint))
    return Launches.stack(rows)


def log_times_and_cells(observations: Sequence[Observation]) -> tuple[Array, list[int]]:
    """A cell is one problem on one device."""
    numbers: dict[object, int] = {}
    cells = [numbers.setdefault((each.device, each.problem), len(numbers)) for each in observations]
    return np.log([each.time_us for each in observations]), cells


def closeness(log_times: Array, cells: ArrayLike) -> Array:
    """Weights that favour each cell's fast configs, since only their order matters."""
    best = pd.Series(log_times).groupby(np.asarray(cells)).transform("min").to_numpy()
    return np.asarray(np.maximum(np.exp(4 * (best - log_times)), 0.02))


def centred(errors: Array, cells: ArrayLike, weights: Array) -> Array:
    """Takes out what a whole cell shares, such as the clock at the time: it changes no ranking."""
    _, numbers = np.unique(cells, return_inverse=True)
    return np.asarray(errors - (np.bincount(numbers, errors * weights) / np.bincount(numbers, weights))[numbers])
