"""Trains a ranker on the shipped history and the database's."""

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.kernels import catalog
from gemmtune.kernels.problem import Device, Key
from gemmtune.tuner.search import history
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Strategy

RECENT_MEASUREMENTS = 20_000


def trained_ranker(key: Key, device: Device, strategy: Strategy, database: Database | None = None) -> Ranker | None:
    """None if the competing families have no history, or no ranker is wanted."""
    if strategy.sampler != "ranker" or strategy.trials is None:
        return None
    families = {instance.family for instance in catalog.competitors(key, device, strategy.family)}
    names = {name for name, instance in catalog.instances(key.op).items() if instance.family in families}
    recent = store.recent_observations(database, key.op, RECENT_MEASUREMENTS) if database else []
    useful = [
        each for each in (*history.read(), *recent) if each.problem.key.op == key.op and each.config.instance in names
    ]
    return Ranker(useful) if useful else None
