"""Which instances and configs a device has for a problem."""

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.families.instance import Family, Footprint, Instance, Kernels, ParameterSpace, TiledInstance

SMALL_BLOCK_M, MAX_SMALL_BLOCKS = 64, 8


@functools.lru_cache(maxsize=4096)
def kernels(key: Key) -> Kernels:
    """Each operation's folder declares them."""
    if key.op == CkKey.op:
        raise InputError("gemmtune does not run Composable Kernel's instances itself; use `gemmtune ck`")
    found: Kernels = import_module(f"gemmtune.kernels.ops.{key.operation}.kernels").kernels(key)
    return found


def instances(key: Key) -> Mapping[str, Instance[Any]]:
    """Every instance of the key's operation and weight format, by name, whatever it runs on."""
    return kernels(key).instances


@functools.lru_cache(maxsize=4096)
def families(key: Key, device: Device) -> Mapping[str, Family]:
    return {family.name: family for family in kernels(key).families if family.runs_on(device)}


def parameter_space(key: Key, device: Device) -> ParameterSpace | None:
    """Where there is one, a search samples it, and lists neither competitors nor candidates."""
    return next(filter(None, (family.space(key) for family in families(key, device).values())), None)


def source_hash(key: Key, config: Config) -> str:
    return instances(key)[config.instance].source_hash()


def order(key: Key, config: Config) -> str | None:
    """The config's order of summation, if the key is batch-invariant and the config can keep that promise."""
    instance = instances(key).get(config.instance) if key.batch_invariant else None
    if instance is None or instance.why_not_kbatch(config.kbatch):
        return None
    return "exact" if kernels(key).is_exact else instance.summation_order(key, config.kbatch)


def why_not(config: Config, key: Key, device: Device) -> str | None:
    """Why `config` cannot run `key` on `device`, if so."""
    instance = instances(key).get(config.instance)
    if instance is None:
        return f"there is no {key.op} instance of that name"
    if instance.family not in families(key, device):
        return f"the {instance.family} family does not run on {device.name}"
    if reason := instance.why_not_kbatch(config.kbatch) or instance.why_not(key, device):
        return reason
    return "its order of summation depends on the batch" if key.batch_invariant and not order(key, config) else None


@functools.lru_cache(maxsize=256)
def competitors(
    key: Key, device: Device, family: str | None = None, in_order: str | None = None
) -> list[Instance[Any]]:
    """The instances that can run `key`: those of `family`, or else of the best tier that has any.

    For a batch-invariant key, only those that can sum `in_order`, or by default in any fixed order.
    """
    present = families(key, device)
    if not present and kernels(key).needs:
        raise InputError(f"{kernels(key).needs}, not {device.name}")
    if family is not None and family not in present:
        raise InputError(f"{device.name} has no family {family!r}; choose from {', '.join(present)}")
    names = [family] if family else present
    suited = (each for each in instances(key).values() if each.family in names and _kbatches(each, key, in_order))
    able = [each for each in suited if not each.why_not(key, device)]
    tier = min((present[each.family].tier for each in able), default=None)
    return [each for each in able if present[each.family].tier == tier]


@functools.lru_cache(maxsize=128)  # The search and the fallback ask for the same ones.
def candidates(
    problem: Problem[Key], device: Device, family: str | None = None, in_order: str | None = None
) -> Mapping[Config, Footprint | None]:
    """Every distinct valid config, less the instances and M tiles that plainly cannot win."""
    found: dict[Config, Footprint | None] = {}
    able = competitors(problem.key, device, family, in_order)
    for instance in _with_useful_tiles(problem, [each for each in able if each.may_win(problem, device)] or able):
        name, kbatches = instance.name, _kbatches(instance, problem.key, in_order)[::-1]
        pairs = zip(kbatches, instance.footprints(problem, kbatches, device), strict=True)
        # KBatch is an upper limit, so several values may give the same launch. Keep the smallest.
        for kbatch, footprint in {pair[1] or pair[0]: pair for pair in pairs}.values():
            found[Config(name, kbatch)] = footprint
    return found


def _kbatches(instance: Instance[Any], key: Key, in_order: str | None) -> Sequence[int]:
    if not key.batch_invariant:
        return () if instance.only_for_invariance else instance.kbatches
    return [each.kbatch for each in instance.configs if (own := order(key, each)) and in_order in (None, own)]


def _with_useful_tiles(problem: Problem[Key], available: Sequence[Instance[Any]]) -> list[Instance[Any]]:
    tiles = {(each.family, each.block_m) for each in available if isinstance(each, TiledInstance)}
    smallest = {(name, problem.key.m_blocks(problem.m, rows)): rows for name, rows in sorted(tiles, reverse=True)}
    few = MAX_SMALL_BLOCKS * problem.key.products(problem.m)
    useful = {(name, rows) for (name, blocks), rows in smallest.items() if rows >= SMALL_BLOCK_M or blocks <= few}
    useful = useful or tiles  # An order of summation may have only small ones.
    return [each for each in available if not isinstance(each, TiledInstance) or (each.family, each.block_m) in useful]


def forget() -> None:
    """For when a kernel has been declared again."""
    for cached in (kernels, families, competitors, candidates):
        cached.cache_clear()


def compile_pool() -> ThreadPoolExecutor:
    """Threads suffice, since NVRTC runs without the interpreter lock."""
    return ThreadPoolExecutor(os.cpu_count(), "gemmtune-compile")
