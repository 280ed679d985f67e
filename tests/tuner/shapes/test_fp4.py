import pytest

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.sources import read
from tests.kernels.models.library_writers import GPT_OSS, MODELOPT
from tests.tuner.shapes.configs import DENSE, GPTQ, MIXTRAL, compressed, quantized

SIZES = {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4}
OSS = quantized(GPT_OSS, {"model_type": "gpt_oss", "num_hidden_layers": 2} | SIZES)
MXFP4 = compressed(type="float")


def formats(shapes):
    return {(each.key.op, each.key.fields.get("weights", ""), each.key.group_size) for each in shapes}


@pytest.mark.parametrize(("tp", "width"), [(1, 2880), (2, 1440), (4, 736)])
def test_gpt_oss_has_only_its_experts_in_shards_of_whole_groups(source, tp, width):
    shapes = read(source(OSS), tp=tp)
    assert [(each.key.n, each.key.k, each.key.experts) for each in shapes] == [(2 * width, 2880, 32), (2880, width, 32)]
    assert formats(shapes) == {("moe", "mxfp4", 32)}
    assert {each.key.dtype for each in shapes} == {"bf16"}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (quantized(MXFP4, MIXTRAL), {}, {("mxfp4", "", 32), ("moe", "mxfp4", 32)}),
        (quantized(MXFP4, MIXTRAL), {"op": "grouped"}, {("grouped", "mxfp4", 32)}),
        (quantized(MXFP4), {"op": "int8"}, {("int8", "", -1)}),
        (MIXTRAL, {"op": "nvfp4"}, {("nvfp4", "", 16), ("moe", "nvfp4", 16)}),
        (quantized(GPTQ | {"sym": False}), {"op": "mxfp4"}, {("mxfp4", "", 32)}),
    ],
)
def test_the_format_is_the_callers_or_else_the_configs(source, config, options, expected):
    assert formats(read(source(config), **options)) == expected


def test_another_group_size_gives_the_layers_as_int4(source):
    with pytest.warns(UserWarning, match="mxfp4 weights have groups of 32"):
        assert formats(read(source(OSS), fields={"group_size": 64})) == {("int4", "", 64), ("moe", "", 64)}


def test_modelopts_exclusions_are_shell_patterns_and_its_activations_are_named(source):
    settings = MODELOPT | {"ignore": ["lm_head", "model.layers.*.self_attn*", "model.layers.1.mlp"]}
    with pytest.warns(UserWarning, match="FP4 activations, but gemmtune runs it weight-only"):
        shapes = read(source(quantized(settings)))
    assert [(each.key.op, each.key.n, each.count) for each in shapes] == [("nvfp4", 6144, 3), ("nvfp4", 1024, 3)]


def test_a_shard_that_cuts_a_group_is_refused(source):
    with pytest.raises(InputError, match=r"K=48 .* use a smaller tp"):
        read(source(quantized(MXFP4, DENSE | {"intermediate_size": 96})), tp=2)
