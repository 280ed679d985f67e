import json
import re

import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.cli import app
from tests.samples import python
from tests.test_imports import modules_after
from tests.tuner.shapes.configs import DEEPSEEK, DENSE, GPTQ, MIXTRAL, compressed, quantized


@pytest.fixture
def run(source, capsys):
    def run(content, options=""):
        app(["shapes", str(source(content)), *options.split()], standalone_mode=False)
        return capsys.readouterr()

    return run


def test_json_lists_a_models_layers_without_m(run):
    listed = json.loads(run(DENSE, "--tp 2 --unfused --group-size 64 --zero-points --json").out)
    assert listed[1] == {
        "op": "int4",
        "n": 128,
        "k": 1024,
        "dtype": "bf16",
        "group_size": 64,
        "zero_points": True,
        "count": 8,
        "tp": [2],
        "layers": ["self_attn.k_proj", "self_attn.v_proj"],
    }


def test_a_field_overrides_the_source(run):
    listed = json.loads(run(DENSE, "--field group_size=32 --field dtype=fp16 --json").out)
    assert {(each["dtype"], each["group_size"]) for each in listed} == {("fp16", 32)}


def test_another_operation_takes_only_the_fields_that_it_has(run):
    table = "M,N,K,dtype\n1,64,128,bf16"
    assert json.loads(run(table, "--op ck --json").out) == [{"op": "ck", "n": 64, "k": 128, "m": 1, "count": 1}]
    with pytest.raises(InputError, match=r"none of its GEMMs has the field 'dtype'"):
        run(table, "--op ck --dtype bf16")
    with pytest.raises(InputError, match=r"^there is no operation 'int3'"):
        run(table, "--op int3")


def test_captured_calls_are_listed_first(run):
    listed = json.loads(run("M,N,K,captured\n1,64,128,no\n2,64,128,yes\n3,64,128,no", "--json").out)
    assert [(each["m"], each.get("captured")) for each in listed] == [(2, True), (1, None), (3, None)]


def test_warnings_go_to_standard_error_as_one_line(run):
    printed = run("".join(f"hipblaslt-bench -m 64 -n 7 -k {k}\n" for k in (128, 77, 128)))
    header, row = (line.split() for line in printed.out.splitlines())
    assert dict(zip(header, row, strict=True)).items() >= {"m": "7", "n": "64", "k": "128", "count": "2"}.items()
    (warning,) = printed.err.splitlines()
    assert warning.startswith("gemmtune: warning: ")


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "options", "advised"),
    [
        (DENSE | FP8, "", {"int4"}),
        (DEEPSEEK | FP8, "--tp 2", {"int4", "moe", "vllm-moe"}),
        (quantized(GPTQ | {"bits": 3}), "", {"int4"}),
        (quantized(GPTQ | {"group_size": 16}), "", {"int4"}),
        (quantized(GPTQ | {"quant_method": "auto-round", "act_bits": 8}), "", {"int4"}),
        (quantized(compressed(type="float", num_bits=8)), "--op int8", {"int8"}),
        (quantized(compressed(num_bits=8, activations={"num_bits": 8})), "", {"int4"}),
        (DENSE | {"hidden_size": 1008, "intermediate_size": 1008}, "", {"int4"}),
        (MIXTRAL | {"intermediate_size": 96}, "--tp 2", {"int4", "moe"}),
    ],
)
def test_the_options_that_a_refusal_advises_work(run, config, options, advised):
    with pytest.raises(InputError) as refusal:
        run(config, options)
    advice = re.findall(r"--[a-z-]+ [\w-]+", str(refusal.value))
    assert {each["op"] for way in advice for each in json.loads(run(config, f"{options} {way} --json").out)} == advised


@pytest.mark.slow
def test_a_model_is_read_from_the_root_of_a_checkout(source):
    """There, our `kernels` folder hides the package that transformers imports."""
    assert "mlp.down_proj" in python("-m", "gemmtune.tuner.cli", "shapes", source(DENSE), USE_HUB_KERNELS="1")


def test_reading_a_table_does_not_import_torch(source, tmp_path):
    table = source("N,K\n64,128")
    loaded = modules_after(f"from gemmtune.tuner.cli.shapes import shapes; shapes({str(table)!r})", tmp_path)
    assert "gemmtune.tuner.shapes.model" in loaded
    assert not loaded & {"torch", "transformers"}
