"""What the plug-in tells the user when a model has been loaded."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank

from gemmtune.kernels.core.problem import Device, Key
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.engines.vllm import logger
from gemmtune.kernels.engines.vllm.policy import Deployment
from gemmtune.kernels.engines.vllm.replacement import Replacement


def log(ours: Sequence[Replacement[Any]], refusals: Counter[str], deployment: Deployment, seconds: float) -> None:
    level = logging.DEBUG if get_tensor_model_parallel_rank() else logging.INFO  # The ranks are alike.
    for reason, count in refusals.items():
        logger.log(level, "gemmtune leaves %d layers to vLLM: %s.", count, reason)
    if not ours:
        return
    keys = {layer.key for each in ours for layer in each.packed}
    sources = Counter(_source(key, deployment.device) for key in keys)
    logger.log(
        level,
        "gemmtune serves %d of %d quantised layers%s, in place of %s. Shapes: %s. Warm-up took %.1f s.",
        len(ours),
        len(ours) + refusals.total(),
        " batch-invariantly" * dispatcher.current.is_batch_invariant,
        " and ".join(sorted({each.matchup.rival for each in ours})),
        ", ".join(f"{count} {source}" for source, count in sorted(sources.items())),
        seconds,
    )
    for note in sorted({each.note for each in ours if each.note}):
        logger.log(level, note)
    if os.environ.get("GEMMTUNE_RECORD") and deployment.has_cuda_graphs:
        logger.log(
            level,
            "GEMMTUNE_RECORD sees each CUDA graph's shapes when it is captured, but not how often it is replayed. "
            "For true counts of small batches, record with --enforce-eager and GEMMTUNE_FORCE=1.",
        )


def _source(key: Key, device: Device) -> str:
    (users, shipped), key = dispatcher.current.tables, dispatcher.current.served_key(key)
    if users.entries_for(key, device):
        return f"from {os.environ.get('GEMMTUNE_TABLE') or 'the loaded table'}"
    return "from the shipped table" if shipped.entries_for(key, device) else "untuned"
