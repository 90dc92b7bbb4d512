"""The speed of a ported model's training step on PyTorch, against the original's.

python benchmarks/ported.py [--device cuda]       # needs transformers
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

import polymp
from timing import hardware, report, turn_about

# The sizes of all-MiniLM-L6-v2 and distilgpt2, whose weights do not matter here.
MODELS: dict[str, Callable[[], Any]] = {
    "MiniLM": lambda: transformers.BertForSequenceClassification(
        transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    ),
    "distilgpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)),
}


def batch_of(name: str, rows: int, length: int, device: str) -> dict[str, Any]:
    ids = torch.randint(1000, (rows, length), device=device)
    mask = torch.ones_like(ids)
    mask[-1, -3:] = 0
    labels = ids[:, 0] % 2 if name == "MiniLM" else ids
    return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}


def stepper(model: Any, batch: dict[str, Any]) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> object:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    device = polymp.init(device=options.device).device
    print(hardware(options.device))
    for name in options.models:
        original = MODELS[name]().to(device)
        with tempfile.TemporaryDirectory() as folder:
            polymp.save_model(original, folder, kwargs=batch_of(name, 3, 10, device))
            port = polymp.load_model(folder)
        batch = batch_of(name, options.rows, options.length, device)
        cases = {"the original": stepper(original, batch), "its port": stepper(port, batch)}
        report(f"{name}, {options.rows} x {options.length}", turn_about(cases, options.rounds))


if __name__ == "__main__":
    main()
