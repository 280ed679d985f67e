"""Fits the fallback's cost model and its correction to recorded times, and replays them. None of it needs a GPU."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from gemmtune.db.store import Observation
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.correction import Correction, inputs, is_fitted
from gemmtune.kernels.dispatch.cost import Array, CostModel, Launches
from gemmtune.tuner.search import ranker

UNITS, STEPS, DECAY = 24, 600, 5e-6
OUTPUT_SCALE = 0.1  # Corrections are about this large, so the weights that are trained stay near 1.
RIVALS, TIE = 15, 0.005  # A row's winner should be ranked before so many favourites of the cost model, or tie.
MAX_ROW_M = 256  # Above it a table's rows are many, and much alike.


class Loss(NamedTuple):
    """The time of a fallback's choice, over the best that was recorded."""

    problem: Problem[Key]
    uncorrected: float
    corrected: float


def fit_cost_model(observations: Sequence[Observation]) -> CostModel:
    launches = ranker.launches_of(observations)
    log_times, cells = ranker.log_times_and_cells(observations)
    weights = ranker.closeness(log_times, cells)

    def errors(logs: Array) -> Array:
        error = np.log(CostModel(*np.exp(logs)).time_us(launches)) - log_times
        # The order within a cell matters most, but the model should also stay true in microseconds.
        return np.asarray((ranker.centred(error, cells, weights) + error / 4) * np.sqrt(weights))

    start = np.log(dataclasses.astuple(CostModel()))
    fit = least_squares(errors, start, bounds=(start - 4, start + 2), loss="soft_l1", f_scale=0.05)
    return CostModel(*(float(f"{value:.3g}") for value in np.exp(fit.x)))


def fit_correction(model: CostModel, observations: Sequence[Observation], entries: Iterable[Entry]) -> Correction:
    """The history gives many configs' times in a few cells, and the tables give the winners of many more."""
    launches = ranker.launches_of(observations)
    log_times, cells = ranker.log_times_and_cells(observations)
    timed, (raced, guesses) = inputs(model, launches), _winners_and_rivals(model, entries)
    centre, spread = timed.mean(0), timed.std(0) + 1e-3
    x, residuals, weights, raced_x, raced_guesses = (
        torch.tensor(each, dtype=torch.float32)
        for each in (
            (timed - centre) / spread,
            log_times - np.log(model.time_us(launches)),
            ranker.closeness(log_times, cells),
            (raced - centre) / spread,
            np.log(guesses),
        )
    )
    cell = torch.tensor(cells)
    shares = weights / torch.bincount(cell, weights)[cell]

    torch.manual_seed(0)
    hidden, output = torch.nn.Linear(x.shape[1], UNITS), torch.nn.Linear(UNITS, 1, bias=False)
    network = torch.nn.Sequential(hidden, torch.nn.Tanh(), output, torch.nn.Flatten(-2))
    optimizer = torch.optim.Adam(network.parameters(), 0.02, weight_decay=2 * DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for _ in range(STEPS):
        error = network(x) * OUTPUT_SCALE - residuals
        within_cell = error - torch.zeros_like(error).index_add(0, cell, error * shares)[cell]
        misfit = torch.nn.functional.smooth_l1_loss(within_cell, 0 * error, reduction="none", beta=0.02) + error**2 / 5
        expected = network(raced_x) * OUTPUT_SCALE + raced_guesses
        upsets = torch.relu(expected[:, :1] - expected - TIE)
        optimizer.zero_grad()
        torch.autograd.backward(misfit @ weights / weights.sum() + 2 * upsets.mean())
        optimizer.step()
        schedule.step()

    first, bias, last = (each.detach().double().numpy() for each in network.parameters())
    seen, matrix = np.vstack([timed, *raced]), (first / spread).T
    return Correction(seen.min(0), seen.max(0), matrix, bias - centre @ matrix, last[0] * OUTPUT_SCALE)


def replay(model: CostModel, correction: Correction, observations: Sequence[Observation]) -> Iterator[Loss]:
    """A choice that was not recorded counts as the slowest that was."""
    cells: dict[tuple[Problem[Key], Device], dict[Config, float]] = {}
    for device, problem, config, time_us in observations:
        cells.setdefault((problem, device), {})[config] = time_us
    for (problem, device), times in cells.items():
        configs, at = _candidates(problem, device)
        chosen = (configs[guess.argmin()] for guess in (model.time_us(at), correction.time_us(model, at)))
        yield Loss(problem, *(times.get(each, max(times.values())) / min(times.values()) for each in chosen))


def _winners_and_rivals(model: CostModel, entries: Iterable[Entry]) -> tuple[Array, Array]:
    """For each measured row, the inputs and the cost model's times of its config and then of its rivals."""
    rows = []
    for entry in (each for each in entries if is_fitted(each.key, each.device)):
        for row in entry.rows:
            if (
                row.timing
                and row.timing.measured_m <= MAX_ROW_M
                and row.config.instance in catalog.instances(entry.key)
            ):
                problem = Problem(entry.key, row.timing.measured_m)
                _, at = _candidates(problem, entry.device)
                winner = ranker.launches_of([Observation(entry.device, problem, row.config, row.timing.time_us)])
                rows.append(np.hstack([winner, np.array(at)[:, model.time_us(at).argsort()[:RIVALS]]]))
    raced = Launches(*np.hstack(rows))
    return inputs(model, raced).reshape(len(rows), RIVALS + 1, -1), model.time_us(raced).reshape(len(rows), -1)


@functools.cache
def _candidates(problem: Problem[Key], device: Device) -> tuple[list[Config], Launches]:
    modelled = {config: footprint for config, footprint in catalog.candidates(problem, device).items() if footprint}
    return list(modelled), Launches.of(problem, device, list(modelled.values()))
