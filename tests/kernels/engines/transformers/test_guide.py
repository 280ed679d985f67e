"""docs/guides/tune-my-model.md, from top to bottom, with a tiny model in place of the real one."""

import re

import pytest
import torch

from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.tuner.shapes import loaded
from tests.kernels.engines.transformers.conftest import logits
from tests.samples import ROOT

GUIDE = (ROOT / "docs" / "guides" / "tune-my-model.md").read_text(encoding="utf-8")


def blocks(language):
    text = GUIDE.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def tiny(transformers, tmp_path):
    """All its layers have one shape, so that there is little to tune."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(16)}, "w3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, vocab_size=16, eos_token_id=None)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "tiny")


@pytest.mark.slow
def test_the_guide_runs_as_written(tiny, run, capsys):
    *steps, saving = blocks("python")
    exec("\n".join(steps), names := {})
    model = names["model"]
    assert len(capsys.readouterr().out.split()) == 1 + 8
    (shape,) = loaded.read(model)
    (entry,) = dispatcher.current.tables[0].entries_for(shape.key, describe(model.device))
    assert entry.row(1).timing

    exec(saving, names)
    assert names["model"] is not model
    assert torch.equal(logits(names["model"]), logits(model))

    listed, _ = (run(line.removeprefix("gemmtune ")) for line in "".join(blocks("sh")).splitlines())
    assert listed.out.splitlines()[1].split()[:7] == ["128", "128", "int4", "bf16", "32", "True", "7"]
