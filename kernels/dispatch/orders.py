"""Orders of summation. All the configs that serve a batch-invariant key on a device must share one."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.fallback import ranked

Times = Mapping[str, float]  # of each order's fastest config at one M


def order_of(entry: Entry) -> str | None:
    """That of its first row that has one. None for an ordinary entry, and if this release has none of its instances."""
    return next(filter(None, (catalog.order(entry.key, row.config) for row in entry.rows)), None)


def why_not(config: Config, key: Key, device: Device, order: str | None) -> str | None:
    """`catalog.why_not`, for a key whose order is settled. An ordinary key's is None."""
    if (reason := catalog.why_not(config, key, device)) or (own := catalog.order(key, config)) == order:
        return reason
    return f"it sums in the order {own}, and this key's is {order}"


def available(key: Key, device: Device, family: str | None = None) -> list[str]:
    """Refuses a key that has none."""
    configs = (config for each in catalog.competitors(key, device, family) for config in each.configs)
    if found := sorted({order for config in configs if (order := catalog.order(key, config))}):
        return found
    cause = f"{key.op} {key.n}x{key.k} cannot be batch-invariant on {device.name}"
    raise InputError(
        f"{cause}: none of its {family or 'own'} kernels has a fixed order of summation; turn the mode off"
    )


@functools.lru_cache(maxsize=4096)
def default_order(key: Key, device: Device) -> str:
    """The one that the cost model expects to lose least over all M."""
    names, ms = available(key, device), spread_of_m(key)
    if len(names) == 1:
        return names[0]
    times = [{name: next(iter(ranked(Problem(key, m), device, None, name).values())) for name in names} for m in ms]
    lost = losses(times, [1] * len(ms))
    return min(lost, key=lost.__getitem__)


def spread_of_m(key: Key) -> list[int]:
    """A few M that stand for all. Half are of decode, unless a token makes several rows."""
    return [1, *(m for m in (16 << 2 * step for step in range(13)) if m <= key.buckets[-1])]


def losses(times: Sequence[Times], weights: Sequence[float]) -> dict[str, float]:
    """Each order's time over the fastest's, as a weighted mean over M. Only those that have a time at every M."""
    names = [name for name in times[0] if all(name in each for each in times)]
    ratios = ([each[name] / min(each.values()) for each in times] for name in names)
    return {name: float(np.average(own, weights=weights)) for name, own in zip(names, ratios, strict=True)}
