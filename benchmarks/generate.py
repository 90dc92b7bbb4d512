"""The tokens a second of `polymp generate` on PyTorch, against transformers' `generate`.

python benchmarks/generate.py [--device cuda]       # needs transformers

Both continue the same prompt greedily, in the same precision and for the same number of tokens, and
turn them into text as they come. Loading the model is not timed.
"""

from __future__ import annotations

import argparse
import itertools
import sys

import numpy as np
import torch
import transformers

import polymp
from polymp import models
from polymp.cli.inputs import Inputs
from polymp.models.generation import Generator
from polymp.native.arrays import SHORT_NAMES
from timing import hardware, report, turn_about

PROMPT = "The history of the printing press begins"


def compare(name: str, precision: str, count: int, rounds: int) -> None:
    inputs, device = Inputs(name), polymp.current_mesh().device
    prompt = inputs.tokenizer.encode(PROMPT, as_prompt=True).tolist()
    ours = Generator(models.load_llama(inputs.files), precision)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=SHORT_NAMES[precision])
    theirs.to(device).generation_config.eos_token_id = None
    texts = {}

    def with_polymp() -> None:
        tokens = itertools.islice(ours.tokens(prompt), count)
        texts["polymp"] = "".join(inputs.tokenizer.stream(tokens, after=prompt))

    def with_transformers() -> None:
        stream = transformers.TextIteratorStreamer(tokenizer, True, skip_special_tokens=True)
        ids = torch.tensor([prompt], device=device)
        options = {"max_new_tokens": count, "do_sample": False, "streamer": stream}
        theirs.generate(ids, attention_mask=torch.ones_like(ids), **options)
        texts["transformers"] = "".join(stream)

    seconds = turn_about({"polymp": with_polymp, "transformers": with_transformers}, rounds, 1)
    report(f"{name}, {precision}, {count} tokens", seconds)
    print("  tokens a second:", *(f"{count / np.median(each):.1f}" for each in seconds.values()))
    if precision == "fp32" and texts["polymp"] != texts["transformers"]:
        sys.exit(f"The texts differ: {texts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=SHORT_NAMES, default=["fp32", "bf16"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    polymp.init(device=options.device)
    print(hardware(options.device))
    for precision in options.precisions:
        compare(options.model, precision, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
