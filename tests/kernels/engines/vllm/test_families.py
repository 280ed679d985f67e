"""The keys that `shapes` lists against those that real vLLM engines call, with dummy weights."""

import itertools
import json
from pathlib import Path

import pytest
import transformers

from gemmtune.tuner.shapes.sources import read
from tests.tuner.shapes.configs import compressed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]

VARIABLES = {"GEMMTUNE_FORCE": 1, "VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": 1}
COMMON = {"num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 256, "max_position_embeddings": 64}
COMMON |= {"pad_token_id": 0, "dtype": "float16"}
COMMON |= {"quantization_config": compressed(["lm_head", "re:.*gate$"], group_size=64) | {"format": "pack-quantized"}}
GROUPED = {"intermediate_size": 896, "head_dim": 64, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
EXPERTS |= {"shared_expert_intermediate_size": 896}
# Each has a hidden size of its own, by which its calls are told from the others'.
FAMILIES = {
    "LlamaForCausalLM": GROUPED | {"hidden_size": 320, "num_key_value_heads": 1},  # Both ranks hold that head.
    "Phi3ForCausalLM": {"hidden_size": 1280, "intermediate_size": 896, "num_attention_heads": 20},  # Stored fused.
    "OPTForCausalLM": {"hidden_size": 1024, "ffn_dim": 896, "num_attention_heads": 16},  # No gate, and other names.
    "MixtralForCausalLM": GROUPED | {"hidden_size": 576, "num_local_experts": 4, "intermediate_size": 384},
    "Qwen2MoeForCausalLM": EXPERTS | {"hidden_size": 1408, "num_attention_heads": 22, "num_key_value_heads": 2},
}


@pytest.fixture(scope="module")
def home(vllm_environment):
    """It holds a folder for each family, and the traffic of each tensor-parallel size."""
    home, jobs = vllm_environment.home / "families", {}
    for name, sizes in FAMILIES.items():
        config = getattr(transformers, name).config_class(**COMMON | sizes, architectures=[name])
        config.save_pretrained(home / name)
    # Two ranks come first: forking is safe only until this process has run a model itself.
    for tp, name in itertools.product((2, 1), FAMILIES):
        variables = {"GEMMTUNE_RECORD": str(home / f"tp{tp}.csv")}
        options = {"load_format": "dummy", "tensor_parallel_size": tp}
        jobs[f"{name} {tp}"] = {"model": str(home / name), "reload": None, "variables": variables, "options": options}
    (home / "jobs.json").write_text(json.dumps(jobs))
    vllm_environment.run(Path(__file__).with_name("serve.py"), home / "jobs.json", **VARIABLES)
    return home


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_keys_are_those_that_the_engine_calls(home, name, tp):
    outcome = json.loads((home / "outcomes.json").read_text())[f"{name} {tp}"]
    assert "error" not in outcome, outcome["error"]
    keys = {each.key for each in read(home / f"tp{tp}.csv")}
    called = {key for key in keys if FAMILIES[name]["hidden_size"] in (key.n, key.k)}
    assert called == {each.key for each in read(home / name, tp=tp)}
