"""`polymp eval`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import polymp
from polymp.cli import options
from polymp.cli.inputs import Inputs, given_length
from polymp.cli.launch import become_ranks, count_ranks, ranks_here
from polymp.data import batches
from polymp.distributed.mesh import check_device, check_layout
from polymp.errors import NonFiniteError, SetupError, check_choice, check_integer
from polymp.models.memory import Footprint, is_surely_cpu
from polymp.numerics.policy import PRECISIONS

_CHAT_TOKENS_A_PASS = 1024


def evaluate(
    context: typer.Context,
    model: options.Model = "tiny",
    text: Annotated[str | None, typer.Option(help="The text itself.")] = None,
    data: Annotated[Path | None, typer.Option(help=options.DATA)] = None,
    seq_len: Annotated[int, typer.Option(help=options.SEQ_LEN)] = 512,
    precision: options.Precision = "fp32",
    nproc: options.Nproc = None,
    tp: options.Tp = 1,
    device: options.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Print a model's mean next-token loss on a text or chats, and how many tokens count."""
    ranks = count_ranks(nproc, default=tp)
    check_layout(ranks, tp, 1, False)
    check_integer("--seq-len", seq_len)
    check_device(device)
    check_choice("--precision", precision, PRECISIONS)
    if (text is None) == (data is None):
        raise SetupError("Give either --text or --data.")
    inputs = Inputs(model)
    inputs.check_trained()
    files = inputs.files
    files.config.check_tensor_parallel(tp)
    if is_surely_cpu(device):
        Footprint(ranks_here(ranks), tp=tp).check(files.config)
    corpus = inputs.read(data or text, given_length(context))
    sequences = batches.for_evaluation(corpus, seq_len, packs=not files.is_port)
    become_ranks(ranks, corpus)

    mesh = polymp.init(tp=tp, device=device)
    for notice in (*inputs.notices, *corpus.notices) if mesh.rank == 0 else ():
        print(notice, file=sys.stderr)
    from polymp.models import pretrained  # importing it binds the backend

    trainer = polymp.Trainer(
        pretrained.load_language_model(files),
        pretrained.loss_for(files),
        precision=precision,
        engine="eager",  # compiling would take longer than evaluating
    )
    mean_length = len(corpus.tokens) / sequences.count
    size = mesh.dp_size * (
        1 if corpus.bounds is None else math.ceil(_CHAT_TOKENS_A_PASS / mean_length)
    )
    shares = sequences.evaluation_batches(batches.Batching(size, mesh.dp_rank, mesh.dp_size))
    loss, count = mean_loss(trainer, shares)
    if not math.isfinite(loss):
        raise NonFiniteError(f"The loss is {loss} in {precision}.")
    if mesh.rank == 0:
        plain = f"loss {loss:.6f} over {count} tokens"
        print(json.dumps({"loss": loss, "tokens": count}) if as_json else plain)


def mean_loss(trainer: polymp.Trainer, shares: Iterable[batches.Batch]) -> tuple[float, int]:
    """Return the mean loss over all counted tokens of all ranks' batches, and their number."""
    total, count = 0.0, 0
    for result in map(trainer.evaluate, shares):
        total, count = total + result.loss * result.count, count + round(result.count)
    return total / count if count else math.nan, count
