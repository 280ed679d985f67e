from collections import Counter

import pytest
import torch

from gemmtune.tuner.shapes.model.architectures import ARCHITECTURES
from gemmtune.tuner.shapes.sources import read
from tests.tuner.shapes.configs import DEEPSEEK, DENSE, MIXTRAL, QWEN_MOE, WIDE_HEADS

SPECIAL = {"mixtral": MIXTRAL, "qwen2_moe": QWEN_MOE, "qwen3_moe": QWEN_MOE}
SPECIAL |= dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), DEEPSEEK)
SPECIAL |= dict.fromkeys(("qwen3", "gemma", "gemma2", "gemma3_text"), WIDE_HEADS)
CONFIGS = [SPECIAL.get(kind, DENSE) | {"model_type": kind} for kind in ARCHITECTURES]
CONFIGS += [each | {"head_dim": 64} for each in CONFIGS if "kv_lora_rank" not in each]
CONFIGS += [DEEPSEEK | {"q_lora_rank": None, "model_type": kind} for kind in ("deepseek_v2", "deepseek_v3")]
CONFIGS += [
    {name: value for name, value in DENSE.items() if name != "num_key_value_heads"} | {"model_type": kind}
    for kind in ("llama", "phi3", "granite")
]


def built(transformers, config):
    """The (N, K, experts) of the blocks' matrices, routers aside. Kimi K2 runs on DeepSeek V3's classes."""
    settings = dict(config)
    kind = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
    found = Counter()
    for name, weight in model.layers.named_parameters():
        if weight.ndim == 2 and not name.endswith(("gate.weight", "router.weight")):
            found[*weight.shape, 0] += 1
        elif weight.ndim == 3:
            experts, n, k = weight.shape
            parts = 2 if "gate_up" in name else 1
            found[n // parts, k, experts] += parts
    return found


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_the_shapes_are_those_that_transformers_builds(transformers, source, config):
    demands = read(source(config), fused=False)
    expected, experts = Counter(), {}
    for (n, k, number), count in built(transformers, config).items():
        expected[n, k] += count
        experts[n, k] = max(number, experts.get((n, k), 0))
    assert {(each.key.n, each.key.k): each.count for each in demands} == expected
    assert {(each.key.n, each.key.k): each.key.fields.get("experts", 0) for each in demands} == experts


@pytest.mark.parametrize("config", [each for each in CONFIGS if each["model_type"] != "kimi_k2"])
def test_a_config_reads_the_same_after_transformers_saves_it(transformers, source, tmp_path, config):
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    assert read(tmp_path) == read(source(config))
