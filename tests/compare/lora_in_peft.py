"""peft's side of test_lora.py: `python lora_in_peft.py start|losses FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

action, folder = sys.argv[1], Path(sys.argv[2])
ids = torch.tensor(np.load(folder / "ids.npy")).reshape(1, -1)


def loss_of(model):
    return torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[0], ids[0, 1:])


if action == "start":
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_attention_heads=2, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")
    )
    model.save_pretrained(folder / "adapter")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.item())
else:
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "peft", dtype=torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")
    losses = [loss_of(each).item() for each in (adapted, merged)]
print(json.dumps(losses))
