"""Prints the losses of a plain training loop, from weights and batches in a folder. No polymp."""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

weights, batches = torch.load(Path(sys.argv[1]) / "start.pt")
config = LlamaConfig(
    vocab_size=256,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
)
model = LlamaForCausalLM(config)
model.load_state_dict(weights)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
history = []
for tokens, targets in batches:
    loss = torch.nn.functional.cross_entropy(model(tokens).logits.flatten(0, 1), targets.flatten())
    loss.backward()
    norm = torch.cat([each.grad.double().flatten() for each in model.parameters()]).norm()
    history.append({"loss": loss.item(), "grad_norm": norm.item()})
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps(history))
