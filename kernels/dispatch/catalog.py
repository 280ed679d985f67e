"""Which instances and configs a device has for a problem."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.families.instance import Family, Footprint, Instance

SMALL_BLOCK_M, MAX_SMALL_BLOCKS = 64, 8


def instances(key: Key) -> Mapping[str, Instance[Any]]:
    return _instances(key if isinstance(key, str) else key.op)


@functools.cache
def _instances(op: str) -> Mapping[str, Instance[Any]]:
    """Every instance of an operation by name, whatever it runs on."""
    return {instance.name: instance for family in registry.operation(op).families for instance in family.instances()}


@functools.cache
def families(key: Key, device: Device) -> Mapping[str, Family[Any]]:
    op = key if isinstance(key, str) else key.op
    return {family.name: family for family in registry.operation(op).families if family.runs_on(device)}


def source_hash(key: Key, config: Config) -> str:
    return instances(key)[config.instance].source_hash()


def why_not(config: Config, key: Key, device: Device) -> str | None:
    """Why `config` cannot run `key` on `device`, if so."""
    instance = instances(key).get(config.instance)
    if instance is None:
        return f"there is no {key.op} instance of that name"
    if instance.family not in families(key, device):
        return f"the {instance.family} family does not run on {device.name}"
    if config.kbatch not in range(1, instance.kbatches[-1] + 1):
        return f"its KBatch must be from 1 to {instance.kbatches[-1]}"
    return instance.why_not(key, device)


@functools.lru_cache(maxsize=256)
def competitors(key: Key, device: Device, family: str | None = None) -> list[Instance[Any]]:
    """The instances that can run `key`: those of `family`, or else of the best tier that the device has."""
    present = families(key, device)
    if family is not None and family not in present:
        raise InputError(f"{device.name} has no family {family!r}; choose from {', '.join(present)}")
    tier = min(each.tier for each in present.values())
    names = {family} if family else {each.name for each in present.values() if each.tier == tier}
    return [each for each in instances(key).values() if each.family in names and not each.why_not(key, device)]


@functools.lru_cache(maxsize=128)  # The search and the fallback rule ask for the same ones.
def candidates(problem: Problem[Key], device: Device, family: str | None = None) -> Mapping[Config, Footprint]:
    """Every distinct valid config, less the M tiles that plainly cannot win."""
    available = competitors(problem.key, device, family)
    block_ms = {(each.family, each.block_m) for each in available}
    wanted = {(name, block_m) for name, block_m in block_ms if _may_win(problem, name, block_m, block_ms)}
    found: dict[Config, Footprint] = {}
    for instance in available:
        if (instance.family, instance.block_m) in wanted:
            # KBatch is an upper limit, so several values may give the same launch. Keep the smallest.
            distinct = {instance.footprint(problem, kbatch, device): kbatch for kbatch in reversed(instance.kbatches)}
            found |= {Config(instance.name, kbatch): footprint for footprint, kbatch in distinct.items()}
    return found


def _may_win(problem: Problem[Key], family: str, block_m: int, block_ms: set[tuple[str, int]]) -> bool:
    blocks = functools.partial(problem.key.m_blocks, problem.m)
    own = blocks(block_m)
    only_pads = any(name == family and other < block_m and blocks(other) == own for name, other in block_ms)
    return not only_pads and (block_m >= SMALL_BLOCK_M or own <= MAX_SMALL_BLOCKS * problem.key.products(problem.m))


def compile_pool() -> ThreadPoolExecutor:
    """Threads suffice, since NVRTC runs without the interpreter lock."""
    return ThreadPoolExecutor(os.cpu_count(), "gemmtune-compile")
