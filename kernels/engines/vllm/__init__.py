"""The vLLM plug-in. Every process of vLLM calls `register`, so all else waits until a quantised model is loaded.

vLLM builds and loads a model in its own way, and then repacks each layer for the kernel that it chose. We step in just
before that, with the weights at hand, so a layer that we turn down at any point still has vLLM's kernel.
"""

import functools
import logging
from typing import Any

from gemmtune.kernels.core.flags import is_set

OLDEST, NEWEST = (0, 26), (0, 36)

logger = logging.getLogger("vllm.gemmtune")  # Below vLLM's, to share its handler, level and format.


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    if is_set("GEMMTUNE_DISABLE"):
        return
    import vllm

    if not (OLDEST <= vllm.__version_tuple__[:2] <= NEWEST or is_set("GEMMTUNE_FORCE")):
        message = "gemmtune is off: it knows vLLM %d.%d to %d.%d, and this is %s. GEMMTUNE_FORCE=1 tries it even so."
        logger.info(message, *OLDEST, *NEWEST, vllm.__version__)
        return
    try:
        from vllm.model_executor.model_loader import base_loader

        repack = base_loader.process_weights_after_loading
    except (ImportError, AttributeError) as error:
        logger.warning("gemmtune is off: this vLLM loads models in a way that it does not know (%s).", error)
        return
    if getattr(repack, "func", None) is not _repack:
        base_loader.process_weights_after_loading = functools.partial(_repack, repack)


def _repack(repack: Any, model: Any, model_config: Any, device: Any) -> None:
    own = functools.partial(repack, model, model_config, device)
    if model_config.quantization is None:
        own()
        return
    try:
        from gemmtune.kernels.engines.vllm import loading

        plan = loading.plan_for(model, device)
    except Exception as error:  # Planning reads vLLM's internals, and changes nothing.
        logger.warning("gemmtune is off: this vLLM's internals are not as it expects (%r).", error)
        own()
    else:
        loading.take_over(plan, f"{type(model).__name__} {model_config.model}", own)
