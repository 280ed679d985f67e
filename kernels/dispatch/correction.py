"""A small network that corrects the cost model, for the kernels and the device whose times it was fitted to."""

import functools
import json
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from gemmtune.kernels.core.problem import Device, Key
from gemmtune.kernels.dispatch.cost import COEFFICIENTS, Array, CostModel, Launches

WEIGHTS = COEFFICIENTS.with_name("correction.json")
FITTED_DEVICE = Device("H100", "sm_90", 132)
FITTED_FIELDS = {"n", "k", "dtype", "group_size", "zero_points"}
CROWDING_RISK = 0.015  # A crowded launch is now and then a fifth slower than its footprint says, so it loses a tie.


def inputs(model: CostModel, at: Launches) -> Array:
    """A row for each launch. N and K are left out, so that what is learnt of one shape holds for others."""
    time, m_blocks = model.time_us(at), np.ceil(at.m / at.block_m)
    block = at.block_m, at.block_n, at.block_k, at.stages, at.warps, at.k_slices, at.resident
    grid = at.parts, at.depth / at.block_k, at.waves, at.stacked, at.blocks / at.sm_count, at.tiles, m_blocks
    fills = (
        at.blocks / (at.waves * at.slots),
        at.blocks / (at.stacked * at.sm_count),
        at.m / (m_blocks * at.block_m),
        at.slots / (at.resident * at.sm_count),
    )
    kinds = at.parts > 1, np.log2(at.parts) % 1 > 0, at.persistent, at.synchronous
    return np.column_stack([*model.limits(at) / time, *np.log([time, *block, *grid]), *fills, *kinds])


@dataclass(frozen=True, eq=False)
class Correction:
    """One hidden layer, whose output is added to the logarithm of the cost model's time."""

    low: Array  # Inputs are held to the range that was measured.
    high: Array
    hidden: Array  # [inputs, units]
    bias: Array
    output: Array

    @classmethod
    def shipped(cls) -> Self:
        return cls(**{name: np.array(values) for name, values in json.loads(WEIGHTS.read_text()).items()})

    def dumps(self) -> str:
        lines = (f'"{each.name}": {json.dumps(getattr(self, each.name).round(4).tolist())}' for each in fields(self))
        return "{\n " + ",\n ".join(lines) + "\n}\n"

    def time_us(self, model: CostModel, at: Launches) -> Array:
        units = np.tanh(inputs(model, at).clip(self.low, self.high) @ self.hidden + self.bias)
        return np.asarray(model.time_us(at) * np.exp(units @ self.output) * (1 + CROWDING_RISK * at.crowded))


def is_fitted(key: Key, device: Device) -> bool:
    """A further field, such as the batch-invariant mode's, means other kernels."""
    return key.op == "int4" and key.identity.keys() <= FITTED_FIELDS and device.resembles(FITTED_DEVICE)


@functools.cache
def shipped() -> tuple[CostModel, Correction]:
    return CostModel.shipped(), Correction.shipped()


def expected_us(key: Key, device: Device, at: Launches) -> Array:
    """What the fallback goes by, in Python and in the C++ library. The key's N and K play no part."""
    model, correction = shipped()
    return correction.time_us(model, at) if is_fitted(key, device) else model.time_us(at)
