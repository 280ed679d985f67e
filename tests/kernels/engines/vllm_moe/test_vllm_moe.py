import importlib.metadata
import importlib.util
import json
from pathlib import Path

import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.core.params import config_of
from gemmtune.kernels.core.problem import Device, Environment
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.tuner.shapes import sources
from tests.samples import python

QWEN = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "torch_dtype": "bfloat16",
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 6144,
}
FORMS = [{}, {"weights": "fp8"}, {"weights": "fp8", "group_size": 128}, {"weights": "int4", "group_size": 128}]
KEYS = [VllmMoeKey(384, 2048, experts=128, top_k=8, **form) for form in FORMS]
LOW = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 64, "num_warps": 8, "num_stages": 5}
TALL = LOW | {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_K": 64}
HAS_VLLM = importlib.util.find_spec("vllm") is not None
VALID_AND_RAN = """
import collections, sys
sys.path.insert(0, sys.argv[1])
from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.engines.vllm_moe.kernel import _is_valid
from tests.tuner.search.test_triton_replay import recorded

times = recorded("mixtral_moe")[16].items()
counts = collections.Counter((_is_valid(params_of(config), 7168, 4096, "", -1), bool(us)) for config, us in times)
print(counts[True, True], counts[True, False], counts[False, True], counts[False, False])
"""


def write_table(keys, name="NVIDIA H100 80GB HBM3", low=LOW):
    rows = [Row(1, 80, config_of(low), ""), Row(81, None, config_of(TALL), "")]
    environment = Environment(Device(name, "sm_90", 132), "580", "13", "2.11")
    Path("table.json").write_text(table_file.dumps(Table(Entry(environment, key, rows) for key in keys)))


def keys_of(folder, config, tp, **fields):
    (folder / "config.json").write_text(json.dumps(config))
    return [shape.key for shape in sources.read(folder, tp=tp, op="vllm-moe", fields=fields)]


@pytest.mark.slow
@pytest.mark.xdist_group("vllm")
def test_vllm_loads_our_files_and_its_kernels_pass_our_check(run, vllm_environment):
    write_table(KEYS)
    run("export --table table.json --format vllm-moe -o configs")
    small = [VllmMoeKey(128, 256, "fp16", 4, 2, **form).fields for form in FORMS]
    exchange = Path("exchange.json").resolve()
    exchange.write_text(
        json.dumps({"exported": [key.fields for key in KEYS], "run": small, "ms": [40, 80, 81, 96, 97, 9999]})
    )
    variables = {
        "VLLM_TUNED_CONFIG_FOLDER": Path("configs").resolve(),
        "TRITON_INTERPRET": 1,
        "CUDA_VISIBLE_DEVICES": "",
    }
    vllm_environment.run(Path(__file__).with_name("in_vllm.py"), exchange, **variables)

    answer, low, tall = json.loads(exchange.read_text()), LOW | {"SPLIT_K": 1}, TALL | {"SPLIT_K": 1}
    for_cuda = tall | {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_K": 128}
    assert answer["loaded"] == [[low] * 2 + [tall] * 4] * 3 + [[low] * 2 + [for_cuda] * 2 + [tall] * 2]
    assert all(0 < error < 1 for error in answer["errors"]), answer["errors"]
    assert [each["BLOCK_SIZE_M"] for each in answer["defaults"]] == [16] * 4


def test_sglangs_files_have_its_names_and_only_its_parameters(run):
    write_table(KEYS)
    run("export --table table.json --format sglang-moe -o out")
    folder = Path("out/configs", "triton_" + importlib.metadata.version("triton").partition("+")[0].replace(".", "_"))
    assert {path.name.replace("device_name=NVIDIA_H100_80GB_HBM3", "GPU") for path in folder.iterdir()} == {
        "E=128,N=384,GPU.json",
        "E=128,N=384,GPU,dtype=fp8_w8a8.json",
        "E=128,N=384,GPU,dtype=fp8_w8a8,block_shape=[128, 128].json",
        "E=128,N=192,GPU,dtype=int4_w4a16.json",
    }
    assert json.loads(max(folder.iterdir()).read_text()) == {"1": LOW, "80": LOW, "81": TALL}


@pytest.mark.parametrize(("gpu", "name"), [("NVIDIA H200 NVL", "NVIDIA_H200"), ("../A100 / 80GB", ".._A100_80GB")])
def test_a_gpu_is_named_as_vllm_names_it(run, gpu, name):
    write_table(KEYS[:1], gpu)
    assert run("export --table table.json --format vllm-moe -o out").out == ""
    assert [path.name for path in Path("out").iterdir()] == [f"E=128,N=384,device_name={name}.json"]


def test_an_export_that_would_mislead_the_engine_is_refused(run):
    write_table([KEYS[0], VllmMoeKey(384, 2048, "fp16", 128, 8)])
    assert "would both be E=128,N=384" in run("export --table table.json --format vllm-moe -o out", 2).err
    write_table(KEYS[:1], low={"BLOCK": 1})
    assert "is not a config of vllm-moe" in run("export --table table.json --format vllm-moe -o out", 2).err
    assert "no rows of vllm-moe" in run("export --table shipped --format vllm-moe -o out", 1).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("quantization", "form"),
    [
        (None, FORMS[0]),
        ({"quant_method": "fp8"}, FORMS[1]),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, FORMS[2]),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"type": "float", "num_bits": 8}}},
            },
            FORMS[1],
        ),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}, FORMS[3]),
    ],
)
def test_a_config_gives_its_experts_on_one_rank(tmp_path, quantization, form):
    found = keys_of(tmp_path, QWEN | {"quantization_config": quantization}, 2)
    assert found == [VllmMoeKey(384, 2048, "bf16", 128, 8, **form)]


def test_options_outrank_the_config_and_groups_shrink_to_fit_a_shard(tmp_path):
    assert keys_of(tmp_path, QWEN, 2, weights="int4") == [KEYS[3]]
    awq = QWEN | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert [(key.n, key.group_size) for key in keys_of(tmp_path, awq, "4,8")] == [(192, 64), (96, 32)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3"}, "no routed experts"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 128}}, "have 8 bits"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size is"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "at tp 4: N=192"),
    ],
)
def test_experts_that_the_kernel_cannot_run_are_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        keys_of(tmp_path, QWEN | changes, 4)


def test_routing_is_as_skewed_as_qwens():
    reached = [KEYS[0].products(m) / 128 for m in (16, 32, 64)]
    assert reached == pytest.approx([0.45, 0.55, 0.69], abs=0.11)


def test_the_space_leaves_out_only_configs_that_failed_on_an_h100(tmp_path):
    (folder := tmp_path / "vllm/model_executor/layers/fused_moe").mkdir(parents=True)
    for path in (folder / "fused_moe.py", tmp_path / "vllm/__init__.py"):
        path.touch()
    assert python("-c", VALID_AND_RAN, tmp_path).split() == ["1240", "16", "0", "144"]


@pytest.mark.skipif(HAS_VLLM, reason="vLLM is installed")
def test_without_vllm_the_message_says_so(run, declarations):
    assert "vllm-moe: it tunes the installed vLLM's kernel" in run("tune --kernel vllm-moe --shape 768x2048", 2).err


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not HAS_VLLM, reason="needs vLLM")
@pytest.mark.parametrize("form", FORMS[1:], ids=["fp8", "fp8-blocks", "int4"])
def test_quantised_experts_are_tuned_and_verified(run, declarations, form):
    Path("config.json").write_text(json.dumps(QWEN))
    fields = " ".join(f"--field {name}={value}" for name, value in form.items())
    printed = run(f"tune --kernel vllm-moe --shapes config.json --tp 2 {fields} --m 16,512 --trials 8 -o table.json")
    assert "wrong result" not in printed.err
    run("export --format vllm-moe -o configs")
    assert len(list(Path("configs").iterdir())) == 1
    run("verify table.json --kernel vllm-moe")
