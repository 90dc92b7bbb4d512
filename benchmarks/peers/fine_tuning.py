"""transformers' model in a plain loop with autocast, fused AdamW and clipping."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from peers import LORA_RANK, Work
from peers.compiled import StockLlama
from polymp.data.chats import IGNORED
from polymp.interfaces.types import Array


def padded_loss(model: Any, chats: Sequence[Any]) -> Any:
    """A chat in each row. A causal model needs no mask for padding at the end."""
    tokens, targets = pad_sequence(chats, batch_first=True, padding_value=IGNORED).unbind(2)
    logits = model(tokens.clamp(min=0), use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def tuned_loss(model: Any, chats: Sequence[Any]) -> Any:
    """All chats in one row, and the head only on the answers."""
    tokens, targets = torch.cat(chats).unbind(1)
    positions = torch.cat([torch.arange(len(chat), device=chat.device) for chat in chats])
    (keep,) = torch.where(targets != IGNORED)
    output = model(tokens[None], position_ids=positions[None], logits_to_keep=keep, use_cache=False)
    return cross_entropy(output.logits[0].float(), targets[keep])


def _loop(
    loss_fn: Callable[..., Any], adapts: bool, work: Work
) -> Callable[[Sequence[Array]], float]:
    model, device, is_half = StockLlama(work).llama, work.device, work.precision == "bf16"
    if adapts:
        import peft

        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        peft.get_peft_model(model.bfloat16() if is_half else model, config)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, work.lr, fused=True)

    def step(chats: Sequence[Array]) -> float:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=is_half):
            loss = loss_fn(model, [torch.tensor(chat, device=device) for chat in chats])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


padded, tuned = (functools.partial(_loop, each, False) for each in (padded_loss, tuned_loss))
with_peft = functools.partial(_loop, tuned_loss, True)
