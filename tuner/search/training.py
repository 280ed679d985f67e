"""Trains a ranker on the shipped history and the database's."""

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.kernels.core.problem import Device, Key
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.search import history
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.strategy import Strategy

RECENT_MEASUREMENTS = 20_000


def trained_ranker(key: Key, device: Device, strategy: Strategy, database: Database | None = None) -> Ranker | None:
    """None if no ranker is wanted."""
    if strategy.sampler != "ranker" or strategy.trials is None:
        return None
    families = competing_families(key, device, strategy)
    recent = store.recent_observations(database, key.op, RECENT_MEASUREMENTS) if database else []

    def is_useful(observation: store.Observation) -> bool:
        """Operations share their main loops, so one's history guides another's search."""
        instance = catalog.instances(observation.problem.key).get(observation.config.instance)
        return instance is not None and instance.family in families

    useful = list(filter(is_useful, (*history.read(), *recent)))
    return Ranker(useful)


def competing_families(key: Key, device: Device, strategy: Strategy) -> set[str]:
    """The one that was asked for, or else those of the best tier."""
    present = catalog.families(key, device).values()
    tier = min(each.tier for each in present)
    return {strategy.family} if strategy.family else {each.name for each in present if each.tier == tier}
