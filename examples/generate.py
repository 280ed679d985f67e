"""Takes a Hugging Face model to int4: tunes its shapes, swaps its linear layers, and generates text.

Needs transformers. Run it as `python examples/generate.py [MODEL] [--prompt TEXT]`.
It writes gemmtune.db and table.json in the current folder.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemmtune.kernels import load_table, swap_linears
from gemmtune.tuner import tune

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLE = "table.json"


def generate(options: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    prompt_length = inputs["input_ids"].shape[1]

    entries = tune(
        sources=[options.model],  # The shapes come from its config.json.
        fused=False,  # transformers runs q, k and v apart, and gate and up.
        dtype="fp16",
        group_size=options.group_size,
        m=[1, prompt_length],  # The whole prompt once, and then one token at a time.
        trials=options.trials,
        device=device,
        output=TABLE,
    )
    print("Tuned", ", ".join(f"{entry.key.n}x{entry.key.k}" for entry in entries))
    load_table(TABLE)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float16).to(device)
    print(f"Swapped {len(swap_linears(model, options.group_size))} layers")

    tokens = model.generate(**inputs.to(device), max_new_tokens=options.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt_length:], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="unquantised; hub id or folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=12, help="the most to generate")
    parser.add_argument("--group-size", type=int, default=32, help="must divide every layer's K")
    parser.add_argument("--trials", type=int, default=16, help="configs to try for each problem")
    options = parser.parse_args()
    try:
        generate(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {str(error).splitlines()[0]}\n")


if __name__ == "__main__":
    main()
