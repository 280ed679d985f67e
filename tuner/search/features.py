"""What a model knows of a config before it is measured: its parameters, its problem and any footprint."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import Array, CostModel, Launches
from gemmtune.kernels.families.instance import Footprint
from gemmtune.tuner.search.space import instance_params

H = TypeVar("H", bound=Hashable)


class Candidates(NamedTuple):
    """Some configs of one problem."""

    device: Device
    problem: Problem[Key]
    footprints: Mapping[Config, Footprint | None]

    @classmethod
    def of(cls, device: Device, problem: Problem[Key], configs: Sequence[Config]) -> "Candidates":
        instances = catalog.instances(problem.key)
        return cls(device, problem, {c: instances[c.instance].footprint(problem, c.kbatch, device) for c in configs})


def features(groups: Sequence[Candidates]) -> pd.DataFrame:
    """A row for each config. `guess_us` is the cost model's time, or the roofline for a config with no footprint."""
    configs = [(each.problem.key, config) for each in groups for config in each.footprints]
    problems = pd.DataFrame(map(_problem_columns, groups)).take(np.repeat(range(len(groups)), _sizes(groups)))
    params = _repeated([(key, config.instance) for key, config in configs], lambda each: instance_params(*each))
    params["kbatch"] = [config.kbatch for _, config in configs]
    frame = pd.concat([problems.reset_index(drop=True), params.add_prefix("param.")], axis=1)

    frame["has_footprint"] = modelled = np.array([f is not None for g in groups for f in g.footprints.values()], bool)
    shared = [Launches.row(each.problem, each.device, ()) for each in groups]
    rows = [start + f for start, g in zip(shared, groups, strict=True) for f in g.footprints.values() if f is not None]
    launches = pd.DataFrame(_launch_columns(Launches.stack(rows)), index=frame.index[modelled])
    pairs = _pair_columns(frame[~modelled]) if not modelled.all() else None
    frame = pd.concat([frame, launches, pairs], axis=1)
    return frame.assign(guess_us=frame["guess_us"].fillna(frame["roofline_us"]))


def _sizes(groups: Sequence[Candidates]) -> list[int]:
    return [len(each.footprints) for each in groups]


def _problem_columns(group: Candidates) -> dict[str, float]:
    problem = group.problem
    fields = {f"key.{name}": value for name, value in problem.key.fields.items()}
    return _numeric({**fields, "M": problem.m, "roofline_us": problem.roofline_us, "SMs": group.device.sm_count})


def _repeated(items: Sequence[H], describe: Callable[[H], Mapping[str, Any]]) -> pd.DataFrame:
    """Describes each distinct item once."""
    places: dict[H, int] = {}
    order = [places.setdefault(item, len(places)) for item in items]
    return pd.DataFrame(_numeric(describe(item)) for item in places).take(order).reset_index(drop=True)


def _numeric(values: Mapping[str, Any]) -> dict[str, float]:
    """Any value but a number gets a column of its own."""
    return dict(
        (name, float(value)) if isinstance(value, int | float) else (f"{name}={value}", 1.0)
        for name, value in values.items()
    )


def _pair_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A kernel's speed turns on products and ratios, such as a tile's area or M over its height, which trees miss."""
    names = ["M", *sorted(name for name in frame.columns if name.startswith("param.") and "=" not in name)]
    sizes = {name: np.maximum(frame[name].to_numpy(), 0.5) for name in names}
    columns = {}
    for first, second in itertools.combinations(names, 2):
        columns[f"{first}*{second}"] = sizes[first] * sizes[second]
        columns[f"{first}/{second}"] = sizes[first] / sizes[second]
    return pd.DataFrame(columns, index=frame.index)


def _launch_columns(at: Launches) -> Mapping[str, Array]:
    model = CostModel.shipped()
    time, m_blocks, steps = model.time_us(at), np.ceil(at.m / at.block_m), at.depth / at.block_k
    return {
        **{name: column for name, column in at._asdict().items() if name not in ("n", "k", "sm_count")},
        **{f"limit {number}": limit / time for number, limit in enumerate(model.limits(at))},
        "guess_us": time,
        "M blocks": m_blocks,
        "fill of the M blocks": at.m / (m_blocks * at.block_m),
        "waves": at.waves,
        "stacked": at.stacked,
        "fill of the waves": at.blocks / (at.waves * at.slots),
        "fill of the SMs": at.blocks / (at.stacked * at.sm_count),
        "blocks an SM": at.blocks / at.sm_count,
        "steps": steps,
        "columns a warp": at.block_n / at.warps * at.k_slices,
        "in flight": np.minimum(at.blocks, at.slots) * at.block_n * at.block_k * np.minimum(at.stages, steps),
    }
