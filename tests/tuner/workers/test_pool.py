import dataclasses
import sys
from types import SimpleNamespace

import pytest

from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner import workers
from gemmtune.tuner.workers import pool


@pytest.fixture
def outside_key(monkeypatch):
    """No other process can import it, like one that a script defines."""

    @dataclasses.dataclass(frozen=True)
    class TaggedKey(Int4Key):
        op = "tagged"
        tag: str = ""

    monkeypatch.setitem(registry.KEY_TYPES, TaggedKey.op, TaggedKey)
    yield TaggedKey
    registry.field_types.cache_clear()


@pytest.mark.slow
def test_a_local_worker_measures_a_key_type_from_outside_the_package(outside_key):
    problem = Problem(outside_key(64, 128, tag="a"), 1)
    with pool.supervised(pool.local_links(["cpu"])) as worker_pools:
        ((worker,),) = worker_pools.values()
        (result,) = worker.screen(problem, [Config("cpu-64x128x256")])
    assert (result.problem, result.failure) == (problem, None)


def test_a_ray_worker_registers_the_key_types_of_its_parent(outside_key, monkeypatch):
    pytest.importorskip("ray")
    stand_in = SimpleNamespace(connect=lambda address, make_worker: make_worker)
    monkeypatch.setitem(sys.modules, f"{workers.__name__}.ray_link", stand_in)
    monkeypatch.setattr(workers, "ray_link", stand_in, raising=False)
    make_worker = pool.ray_links("unused")
    del registry.KEY_TYPES[outside_key.op]
    with make_worker():
        assert registry.make_key("tagged", {"n": 64, "k": 128, "tag": "a"}) == outside_key(64, 128, tag="a")
