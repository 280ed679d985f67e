"""What a serving process needs: packing, the kernels and the dispatcher.

The names in __init__.pyi load on first use, so that querying and exporting never import torch.
"""

import lazy_loader

from gemmtune.kernels.core import moved
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

for _key_type in (Int4Key, Int8Key, Mxfp4Key, Nvfp4Key, GroupedKey, MoeKey, BatchedKey, Int4x4Key, CkKey, VllmMoeKey):
    registry.register(_key_type)
moved.alias_old_modules()
