"""The `bench` command. It prints each key's times as they come, so that a run that is cut short keeps them."""

import contextlib
import json
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

import torch

from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher, orders
from gemmtune.reports import wording
from gemmtune.tuner.cli import display
from gemmtune.tuner.measure import workloads
from gemmtune.tuner.measure.bench import Bench, OneFamily
from gemmtune.tuner.measure.comparison import BANDS, BEST_PEER, OURS, PEERS, ROOFLINE, Cell, Summary, summarise
from gemmtune.tuner.measure.roofline import Roofline
from gemmtune.tuner.shapes.presets import REFERENCE_GRID, parse_ms
from gemmtune.tuner.shapes.request import Request

_BAND_NAMES = {"M <= 128": "M <= 128, decode", "M > 128": "M > 128, prefill"}


def tasks(request: Request) -> dict[Key, list[int]]:
    """Each key's M: those asked for, or else those that its source names, or else the reference grid's."""
    if request.m is None and not request.sources:
        request = replace(request, m=REFERENCE_GRID)
    found: dict[Key, list[int]] = {}
    for cell in request.cells():
        if request.m is not None or cell.counted or cell.problem.m in REFERENCE_GRID:
            found.setdefault(cell.problem.key, []).append(cell.problem.m)
    within_layers = {later for key in found for later in workloads.gemms(key)[1:]}
    return {key: sorted(ms) for key, ms in found.items() if key not in within_layers}


def run(
    tasks: Mapping[Key, Sequence[int]],
    device: torch.device,
    family: str | None,
    without: Collection[str],
    bands: Sequence[str],
    as_json: bool,
) -> None:
    environment, cells = devices.environment(device), list[Cell]()
    ranges = {**BANDS, **{f"M = {band}": _span(band) for band in bands}}
    if unknown := [name for name in without if name not in PEERS]:
        raise InputError(f"there is no peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    for key in tasks:
        catalog.instances(key)  # Refuses an operation that gemmtune does not run.
        if key.batch_invariant:
            orders.available(key, environment.device, family)  # Refuses a key that cannot be.
        if family is not None and not catalog.competitors(key, environment.device, family):
            raise InputError(f"the {family} family cannot run {key}")
    # A key says for itself whether it is batch-invariant.
    dispatcher.current = dispatcher.current.in_mode(False) if family is None else OneFamily(family, dispatcher.current)
    bench = Bench(device, without)
    try:
        for key, ms in tasks.items():
            cells += (own := display.collect(bench.cells(key, ms), len(ms), "bench", lambda each: each.problem.key))
            with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
                _print_cells(environment, own)
    finally:
        if cells:
            (_print_json if as_json else _print_summary)(environment, bench.roofline, cells, summarise(cells, ranges))
    if failed := [cell for cell in cells if OURS in cell.left_out]:
        raise TuningError(
            f"gemmtune failed in {len(failed)} cells, first at {failed[0].problem}: {failed[0].left_out[OURS]}"
        )


def _span(band: str) -> range:
    ms = parse_ms(band)
    return range(ms[0], ms[-1] + 1)


def _print_cells(environment: Environment, cells: Sequence[Cell]) -> None:
    """Of one key."""
    peers = list(dict.fromkeys(peer for cell in cells for peer in cell.times_us))
    has_best = any(cell.best_peer for cell in cells)

    def line(cell: Cell) -> list[object]:
        times, ratios = [f"{cell.times_us[peer]:.1f}" if peer in cell.times_us else "" for peer in peers], cell.speedups
        best = f"{ratios[BEST_PEER]:.2f}x {cell.best_peer}" if BEST_PEER in ratios else ""
        share = f"{ratios[ROOFLINE]:.0%}" if ratios else ""
        return [cell.problem.m, cell.config.instance, cell.config.kbatch, *times, *[best] * has_best, share]

    timed = "the whole layer" if len(workloads.gemms(cells[0].problem.key)) > 1 else "a call"
    title = f"{cells[0].problem.key} on {environment.device.name}: microseconds for {timed}"
    display.print_table(
        title, ["M", "instance", "KBatch", *peers, *[BEST_PEER] * has_best, ROOFLINE], list(map(line, cells))
    )
    if host := cells[0].host_us:
        print("Host time of an eager call:", ", ".join(f"{peer} {time:.1f}" for peer, time in host.items()))
    for peer in dict.fromkeys(peer for cell in cells for peer in cell.left_out):
        failed = [cell for cell in cells if peer in cell.left_out]
        ms = ", ".join(str(cell.problem.m) for cell in failed)
        print(wording.printable(f"{peer} failed at M = {ms}: {failed[0].left_out[peer]}"))
    sys.stdout.flush()


def _print_summary(
    environment: Environment, roofline: Roofline, cells: Sequence[Cell], summaries: Sequence[Summary]
) -> None:
    lines = [
        [
            _BAND_NAMES.get(each.band, each.band),
            each.peer,
            each.cells,
            f"{each.geomean:.3f}x",
            f"{each.worst:.3f}x at {each.worst_cell}",
        ]
        for each in summaries
    ]
    display.print_table(
        f"gemmtune's speed on {environment.device.name}",
        ["range", "against", "cells", "geometric mean", "worst cell"],
        lines,
    )
    print(f"The roofline is {roofline.gb_per_s:.4g} GB/s or {roofline.tflop_per_s:.3g} TFLOP/s")
    if failed := dict.fromkeys(peer for cell in cells for peer in cell.left_out):
        print(f"Left out where they failed: {', '.join(failed)}")


def _print_json(
    environment: Environment, roofline: Roofline, cells: Sequence[Cell], summaries: Sequence[Summary]
) -> None:
    listed = [
        {"op": cell.problem.key.op, **cell.problem.key.fields, "m": cell.problem.m, **asdict(cell.config)}
        | {"time_us": cell.times_us, "host_us": cell.host_us, "roofline_us": cell.roofline_us}
        | {"best_peer": cell.best_peer, "left_out": cell.left_out}
        for cell in cells
    ]
    report = {"environment": asdict(environment), "roofline": asdict(roofline), "cells": listed}
    print(json.dumps(report | {"summary": list(map(asdict, summaries))}, indent=1))
