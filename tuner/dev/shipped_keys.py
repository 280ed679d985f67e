"""The keys of the shipped tables, in parts that each take a few minutes to tune."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmtune.kernels.core.buckets import M_BUCKETS, buckets_to
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import DTYPES, FieldValue, Key, Problem
from gemmtune.tuner.shapes.presets import PRESETS, Shape, keys_for

Fields = Mapping[str, FieldValue]


class Model(NamedTuple):
    hidden: int
    intermediate: int
    query_width: int
    kv_width: int
    tps: tuple[int, ...]

    def shapes(self) -> Iterator[Shape]:
        """Fused qkv, o, fused gate and up, and down, on one rank."""
        for tp in self.tps:
            yield from (
                ((self.query_width + 2 * self.kv_width) // tp, self.hidden),
                (self.hidden, self.query_width // tp),
            )
            yield from ((2 * self.intermediate // tp, self.hidden), (self.hidden, self.intermediate // tp))


MODELS = {
    "Llama 3.1 8B": Model(4096, 14336, 4096, 1024, (1, 2)),
    "Llama 3.3 70B": Model(8192, 28672, 8192, 1024, (1, 2, 4)),
    "Qwen2.5-7B": Model(3584, 18944, 3584, 512, (1, 2)),
    "Qwen3-4B": Model(2560, 9728, 4096, 1024, (1,)),
    "Qwen3-8B": Model(4096, 12288, 4096, 1024, (1, 2)),
    "Qwen3-14B": Model(5120, 17408, 5120, 1024, (1, 2)),
    "Qwen3-32B": Model(5120, 25600, 8192, 1024, (1, 2, 4)),
}
# Those that checkpoints most often have. The other combinations would double the time.
FORMATS: Mapping[str, Fields] = {
    "fp16": {},
    "bf16": {"dtype": "bf16"},
    "fp16-zeros": {"zero_points": True},
    "bf16-zeros": {"dtype": "bf16", "zero_points": True},
    "bf16-64": {"dtype": "bf16", "group_size": 64},
    "bf16-32": {"dtype": "bf16", "group_size": 32},
    "bf16-32-zeros": {"dtype": "bf16", "group_size": 32, "zero_points": True},
}
# The hidden size, the intermediate size, and the rest of the key.
EXPERTS: Mapping[str, tuple[int, int, Fields]] = {
    "Qwen3-30B-A3B": (2048, 768, {"experts": 128, "top_k": 8}),
    "Mixtral-8x7B": (4096, 14336, {"experts": 8, "top_k": 2}),
    "gpt-oss-20b": (2880, 2880, {"experts": 32, "top_k": 4, "weights": "mxfp4", "group_size": 32}),
}
GPT_OSS: Fields = {"dtype": "bf16", "activation": "swigluoai", "interleaved": True}
QWEN3_MOE_ATTENTION = (5120, 2048), (2048, 4096)  # Mixtral's is Llama's, and gpt-oss's is not quantised.


class Part(NamedTuple):
    keys: Sequence[Key]
    ms: Sequence[int]

    @property
    def seconds(self) -> float:
        """An estimate for an H100 with 16 cores and nothing compiled, scaled from the times of tuning qwen2-72b."""
        calls_us = sum(Problem(key, m).roofline_us for key, m in itertools.product(self.keys, self.ms))
        kernels = {(key.settings if key.op == "moe" else "") for key in self.keys}
        return 15 + 20 * len(kernels) + len(self.keys) * (1.5 + 0.04 * len(self.ms)) + 135e-6 * calls_us


def preset_keys(dtype: str) -> list[Key]:
    shapes = [shape for name, preset in PRESETS.items() if name != "demo" for shape in preset]
    return keys_for(shapes, None, "int4", {"dtype": dtype})


def parts() -> dict[str, Part]:
    """No key is in two. The models' layers stop at M = 256: larger M take most of the time, and gain least."""
    found = {f"presets-{dtype}": Part(preset_keys(dtype), M_BUCKETS) for dtype in DTYPES}
    presets = {key for part in found.values() for key in part.keys}
    shapes = [*(shape for model in MODELS.values() for shape in model.shapes()), *QWEN3_MOE_ATTENTION]
    for name, fields in FORMATS.items():
        found[name] = Part(
            [key for key in keys_for(shapes, None, "int4", fields) if key not in presets], buckets_to(256)
        )
    return found | {"experts": Part(list(_expert_keys()), M_BUCKETS)}


def _expert_keys() -> Iterator[Key]:
    for hidden, intermediate, fields in EXPERTS.values():
        for more in [GPT_OSS] if "weights" in fields else [{"dtype": dtype} for dtype in DTYPES]:
            yield make_key("moe", {"n": 2 * intermediate, "k": hidden, **fields, **more})
            yield make_key("moe", {"n": hidden, "k": intermediate, "projection": "down", **fields, **more})
