"""Writes a calibrated int4 checkpoint with llm-compressor's GPTQ, for `from_pretrained` or vLLM to load.

Needs `pip install llmcompressor`, best in an environment of its own, and nothing of gemmtune.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="unquantised; hub id or folder")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--text", type=Path, help="to calibrate on; by default Python's language reference")
    parser.add_argument("--samples", type=int, default=16, help=f"of {LENGTH} tokens, from the start of the text")
    parser.add_argument("--group-size", type=int, default=64, help="must divide every layer's K")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text("utf-8-sig") if options.text else "".join(topics.values()))["input_ids"]
    samples = [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)][: options.samples]
    dataset = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(each) for each in samples]})

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": options.group_size}
    recipe = GPTQModifier(config_groups={"int4": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    model = AutoModelForCausalLM.from_pretrained(options.model)
    oneshot(model=model, dataset=dataset, recipe=recipe, max_seq_length=LENGTH, num_calibration_samples=len(samples))
    model.save_pretrained(options.output, save_compressed=True)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
