"""Takes a Hugging Face model to int4: tunes its shapes, swaps its linear layers, and generates text.

Needs transformers. Run it as `python examples/generate.py [MODEL] [--prompt TEXT]`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmtune.kernels import load_table, swap_linears
from gemmtune.tuner import tune


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub id or folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=12, help="the most to generate")
    parser.add_argument("--group-size", type=int, default=32, help="must divide every layer's K")
    parser.add_argument("--table", type=Path, default="table.json", help="where the tuned table goes")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    prompt_length = inputs["input_ids"].shape[1]

    swapped = swap_linears(model, options.group_size)
    print(f"Swapped {len(swapped)} layers")

    # Generation multiplies the whole prompt once, and then one token at a time.
    entries = tune(
        shapes=[(layer.out_features, layer.in_features) for layer in map(model.get_submodule, swapped)],
        dtype="fp16",
        group_size=options.group_size,
        m=[1, prompt_length],
        trials=16 if device == "cuda" else 4,
        output=options.table,
    )
    print("Tuned", ", ".join(f"{entry.key.n}x{entry.key.k}" for entry in entries))
    load_table(options.table)

    tokens = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt_length:], skip_special_tokens=True))


if __name__ == "__main__":
    main()
