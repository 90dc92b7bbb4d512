"""Small Qwen2, Qwen3 and Mistral models on their way from transformers through polymp and back.

python families.py make|train|check FOLDER
"""

import sys
from pathlib import Path

import numpy as np

import polymp

WINDOW = {"use_sliding_window": True, "max_window_layers": 1}
FAMILIES = {"qwen2": WINDOW, "qwen3": {**WINDOW, "head_dim": 16}, "mistral": {}}
IDS, STEPS, RATE = np.random.default_rng(0).integers(0, 37, (2, 12)), 3, 0.05


def make(folder):
    import torch
    import transformers

    sizes = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
    config = transformers.AutoConfig.for_model(folder.name, **sizes, **FAMILIES[folder.name])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)


def train(folder):
    from polymp import models

    polymp.init()
    logits = polymp.to_numpy(models.load_llama(folder)(polymp.tensor(IDS)))
    np.save(folder / f"logits-{polymp.init(tp=2).rank}.npy", logits)
    model = models.load_llama(folder)
    trainer = polymp.Trainer(model, models.next_token_loss, optimizer=polymp.SGD(RATE))
    for _ in range(STEPS):
        trainer.step({"tokens": IDS[:, :-1], "targets": IDS[:, 1:]})
    trainer.save(folder.with_suffix(".run"))


def check(folder):
    import torch
    import transformers

    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor(IDS)
    model, tuned = load(folder), load(folder.with_suffix(".tuned"))
    before = (model(ids).logits - torch.tensor(np.load(folder / "logits-0.npy"))).abs().max()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    after = (model(ids).logits - tuned(ids).logits).abs().max()
    print(f"{folder.name}: logits differ by {before:.1e}, and after training by {after:.1e}")
    assert type(tuned) is type(model)
    assert max(before, after) < 2e-5


if __name__ == "__main__":
    for family in FAMILIES:
        globals()[sys.argv[1]](Path(sys.argv[2]) / family)
