"""`polymp eval`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Annotated

import typer

import polymp
from polymp import models
from polymp.cli import options
from polymp.cli.launch import become_ranks, count_ranks, ranks_here
from polymp.data.corpus import Corpus
from polymp.data.windows import evaluation_batches
from polymp.distributed.mesh import check_device, check_layout
from polymp.errors import NonFiniteError, SetupError, check_choice, check_integer
from polymp.models.hub import ModelFiles
from polymp.models.memory import Footprint, is_surely_cpu
from polymp.numerics.policy import PRECISIONS


def evaluate(
    model: options.Model = "tiny",
    text: Annotated[str | None, typer.Option(help="The text itself.")] = None,
    data: Annotated[Path | None, typer.Option(help=options.DATA)] = None,
    seq_len: Annotated[int, typer.Option(help="A longer text is cut into such windows.")] = 512,
    precision: options.Precision = "fp32",
    nproc: options.Nproc = None,
    tp: options.Tp = 1,
    device: options.Device = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Print a model's mean next-token loss on a text, and how many tokens it predicted."""
    ranks = count_ranks(nproc, default=tp)
    check_layout(ranks, tp, 1, False)
    check_integer("--seq-len", seq_len)
    check_device(device)
    check_choice("--precision", precision, PRECISIONS)
    if (text is None) == (data is None):
        raise SetupError("Give either --text or --data.")
    files = ModelFiles.find(model)
    files.config.check_tensor_parallel(tp)
    if is_surely_cpu(device):
        Footprint(ranks_here(ranks), tp=tp).check(files.config)
    corpus = Corpus.read(data or text, files.encoder, files.config.vocab_size)
    if len(tokens := corpus.tokens) < 2:
        raise SetupError(f"{corpus.name} has {len(tokens)} tokens; a loss needs at least 2.")
    become_ranks(ranks, corpus)

    mesh = polymp.init(tp=tp, device=device)
    trainer = polymp.Trainer(
        models.load_llama(files),
        models.next_token_loss,
        precision=precision,
        count_fn=models.count_tokens,
        engine="eager",  # compiling would take longer than evaluating
    )
    batches = evaluation_batches(tokens, seq_len, mesh.dp_rank, mesh.dp_size)
    results = [trainer.evaluate(batch) for batch in batches]
    count = round(sum(result.count for result in results))
    loss = sum(result.loss * result.count for result in results) / count
    if not math.isfinite(loss):
        raise NonFiniteError(f"The loss is {loss} in {precision}.")
    if mesh.rank == 0:
        plain = f"loss {loss:.6f} over {count} tokens"
        print(json.dumps({"loss": loss, "tokens": count}) if as_json else plain)
