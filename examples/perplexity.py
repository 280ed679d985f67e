"""Prints a model's perplexity on a short text, and how it continues a prompt."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmtune.kernels import from_pretrained

LENGTH = 512


@torch.no_grad()
def perplexity(model, tokens: list[int]) -> float:
    """Over windows of LENGTH tokens that do not overlap."""
    windows = [each[None] for each in torch.tensor(tokens, device=model.device).split(LENGTH) if len(each) > 1]
    total = sum(model(each, labels=each).loss * (each.numel() - 1) for each in windows)
    return float(torch.exp(total / sum(each.numel() - 1 for each in windows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="hub id or folder")
    parser.add_argument("--plain", action="store_true", help="load it with transformers and the format's own library")
    parser.add_argument("--quantize", choices=["int4", "int8"], help="round a dense model to nearest")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--zero-points", action="store_true")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    parser.add_argument("--tokens", type=int, default=4096, help="how many to score, from the end of the text")
    parser.add_argument("--prompt", default="The capital of France is")
    options = parser.parse_args()

    if options.plain:
        model = AutoModelForCausalLM.from_pretrained(options.model)
    else:
        rounding = {name: getattr(options, name) for name in ("quantize", "group_size", "zero_points")}
        model = from_pretrained(options.model, **rounding)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
    print(f"Perplexity {perplexity(model, tokenizer(text, verbose=False)['input_ids'][-options.tokens :]):.2f}")
    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))


if __name__ == "__main__":
    main()
