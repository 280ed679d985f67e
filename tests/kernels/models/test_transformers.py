"""Whole models, as transformers builds them. Only the test of the real one needs the network."""

import copy
import runpy
import sys
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_model, save_model

from gemmtune.kernels import from_pretrained, load_checkpoint, swap_linears
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.tuner.shapes import sources
from tests.kernels.models.writers import COMPRESSED_WEIGHTS, SETTINGS, quantise, save
from tests.samples import ROOT

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}


@pytest.fixture
def build(transformers):
    def build(kind="llama", device="cpu", **settings):
        config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | settings)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    return build


@torch.no_grad()
def logits(model, tokens=None):
    tokens = torch.arange(3, 15)[None] if tokens is None else tokens
    return model(tokens.to(model.device)).logits.float().cpu()


def assert_close(found, expected):
    """fp16 rounding leaves a few thousandths. Rounding the weights to 4 bits gives over a tenth."""
    assert (found - expected).norm() < 0.01 * expected.norm()


def keys(model, names):
    return {model.get_submodule(name).weight.key for name in names}


def swap_beside_dense(model):
    """Swaps the layers, and returns a float32 copy of the model that holds their dequantised weights."""
    dense = copy.deepcopy(model).float()
    for name in swap_linears(model, 32):
        dense.get_submodule(name).weight.data = model.get_submodule(name).dequantize(torch.float32)
    return dense


def save_compressed(model, folder, group_size):
    """Has compressed-tensors round the model, with zero points, and write it."""
    library = pytest.importorskip("compressed_tensors")
    group = {"targets": ["Linear"], "weights": COMPRESSED_WEIGHTS | {"group_size": group_size}}
    config = library.QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            low, high = layer.weight.data.unflatten(1, (-1, group_size)).aminmax(dim=2)
            scales, zeros = library.quantization.utils.calculate_qparams(low, high, scheme.weights)
            layer.weight_scale.data.copy_(scales)
            layer.weight_zero_point.data.copy_(zeros)
    compressor = library.ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.slow
def test_a_real_model_that_compressed_tensors_quantised_has_that_librarys_perplexity(transformers, tmp_path):
    try:  # Without a network, from_pretrained would retry for most of a minute.
        folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    except OSError:
        pytest.skip(f"cannot download {REAL_MODEL}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    save_compressed(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path, 32)
    # On so short a text, bf16's own rounding moves either figure by half a percent.
    ours = from_pretrained(tmp_path, dtype=torch.float16)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    perplexity = runpy.run_path(ROOT / "examples" / "perplexity.py")["perplexity"]
    tokens = tokenizer(topics["while"] + topics["for"])["input_ids"][:256]
    assert perplexity(ours, tokens) == pytest.approx(perplexity(theirs, tokens), rel=0.01)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=2, do_sample=False) for each in (ours, theirs)))


def test_a_swapped_model_matches_its_dequantised_weights_and_survives_saving(build, tmp_path, device):
    dense = swap_beside_dense(model := build(device=device, tie_word_embeddings=True))
    assert_close(logits(model), logits(dense))
    save_model(model, tmp_path / "int4.safetensors")
    swap_linears(new := build(device=device, tie_word_embeddings=True))
    load_model(new, tmp_path / "int4.safetensors")
    assert torch.equal(logits(new), logits(model))


@pytest.mark.parametrize(
    ("kind", "form", "group", "symmetric"),
    [
        ("llama", "gptq", 128, True),
        ("qwen2", "awq", 64, False),
        ("qwen3", "gptq_v2", -1, False),
        ("gemma3_text", "compressed-tensors", 32, False),
    ],
)
def test_a_checkpoint_runs_with_the_keys_that_its_config_tunes(build, kind, form, group, symmetric, tmp_path, device):
    dense = build(kind, num_key_value_heads=2)
    state = quantise(dense, form, group=256 if group == -1 else group, symmetric=symmetric)
    save(tmp_path, state, SETTINGS[form] | {"group_size": group, "sym": symmetric}, dense.config.to_dict())
    names = load_checkpoint(model := build(kind, "meta", num_key_value_heads=2), tmp_path, device=device)
    assert_close(logits(model), logits(dense))
    assert keys(model, names) == {each.key for each in sources.read(tmp_path, fused=False)}


def test_a_checkpoint_that_compressed_tensors_wrote_gives_its_logits(build, tmp_path):
    save_compressed(theirs := build(), tmp_path, 32)
    ours = build(device="meta")
    assert len(load_checkpoint(ours, tmp_path)) == 14
    assert_close(logits(ours), logits(theirs))


def test_the_example_tunes_swaps_and_generates(build, transformers, tmp_path, monkeypatch, capsys):
    vocabulary = {f"w{index}": index for index in range(SIZES["vocab_size"])}
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (model := build(eos_token_id=None)).save_pretrained(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--prompt", "w3 w4", "--tokens", "3", "--trials", "2"])
    runpy.run_path(ROOT / "examples" / "generate.py", run_name="__main__")

    tuned, swapped, text = capsys.readouterr().out.splitlines()
    assert (tuned, swapped) == ("Tuned 256x256", "Swapped 14 layers")
    assert len(text.split()) == 3
    (key,) = keys(model, swap_linears(model, 32))
    device = describe(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    (entry,) = dispatcher.current.tables[0].entries_for(key, device)
    assert entry.row(1).timing

    sys.argv += ["--group-size", "48"]
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(ROOT / "examples" / "generate.py", run_name="__main__")
    assert "must be 32, 64, 128 or -1" in capsys.readouterr().err.splitlines()[-1]
