"""`polymp train`."""

from __future__ import annotations

import contextlib
import math
import time
from pathlib import Path
from typing import Annotated

import typer

import polymp
from polymp import models, registry
from polymp.checkpoint.manifest import Manifest
from polymp.cli import options
from polymp.cli.checkpoints import REMEMBERED, Saver, check_saving, recall_flags
from polymp.cli.launch import become_ranks, count_ranks, ranks_here
from polymp.cli.report import Report
from polymp.data.corpus import Corpus
from polymp.data.windows import TrainingWindows
from polymp.distributed.mesh import check_device, check_layout
from polymp.distributed.messages import check_same
from polymp.errors import SetupError, check_choice, check_integer, check_number, import_extra
from polymp.models.hub import ModelFiles
from polymp.models.memory import Footprint, is_surely_cpu
from polymp.numerics.policy import PRECISIONS

# Nodes may be given different flags. The trainer compares its own settings.
_ON_EVERY_RANK = ("steps", "batch", "seq_len", "seed", "save_every")


def train(
    context: typer.Context,
    data: Annotated[
        Path | None, typer.Option(help=options.DATA, show_default="Python's help topics")
    ] = None,
    model: options.Model = "tiny",
    steps: Annotated[int, typer.Option(help="The step to end on.")] = 100,
    batch: Annotated[int, typer.Option(help="Sequences per step, over all ranks.")] = 12,
    micro_batch: Annotated[
        int | None, typer.Option(help="Sequences per rank and pass.", show_default="one pass")
    ] = None,
    seq_len: Annotated[int, typer.Option(help="Tokens per sequence.")] = 64,
    lr: Annotated[
        float | None,
        typer.Option(help="AdamW's rate.", show_default="1e-3; 2e-5 for pretrained weights"),
    ] = None,
    schedule: Annotated[str, typer.Option(help="constant, linear, cosine or step.")] = "constant",
    warmup: Annotated[int, typer.Option(help="Steps of linear warm-up.")] = 0,
    clip: Annotated[float | None, typer.Option(help="Clip gradients to this norm.")] = None,
    seed: Annotated[int, typer.Option(help="Decides fresh weights and the data order.")] = 0,
    precision: options.Precision = "fp32",
    fp8_scaling: Annotated[
        str | None, typer.Option(help="delayed or current.", show_default="delayed")
    ] = None,
    fp8_reduce: Annotated[
        bool, typer.Option("--fp8-reduce", help="Send gradients between ranks as FP8.")
    ] = False,
    nproc: options.Nproc = None,
    tp: options.Tp = 1,
    sp: Annotated[bool, typer.Option("--sp", help="Sequence parallel, with --tp.")] = False,
    pp: Annotated[int, typer.Option(help="Pipeline stages.")] = 1,
    zero: Annotated[int, typer.Option(help="The ZeRO stage, 0 to 3.")] = 0,
    recompute: Annotated[
        bool, typer.Option("--recompute", help="Recompute each layer's activations.")
    ] = False,
    compile: Annotated[
        bool | None,
        typer.Option(
            "--compile/--no-compile",
            help="Compile the model's blocks.",
            show_default="where it is known to pay",
        ),
    ] = None,
    auto_parallel: Annotated[
        bool, typer.Option("--auto-parallel", help="OneFlow's automatic parallelism.")
    ] = False,
    engine: Annotated[str | None, typer.Option(help="graph or eager.")] = None,
    device: options.Device = None,
    log: Annotated[Path | None, typer.Option(help="Write a JSON line for each step.")] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(help="Write TensorBoard logs in this folder.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save checkpoints in this folder.")] = None,
    save_every: Annotated[
        int | None, typer.Option(help="Steps between checkpoints.", show_default="only the last")
    ] = None,
    keep: Annotated[int, typer.Option(help="How many checkpoints stay; 0 for all.")] = 3,
    resume: Annotated[
        Path | None,
        typer.Option(
            help="A run's folder or one checkpoint. Its flags are the defaults, layout aside.",
            is_eager=True,
            callback=recall_flags,
        ),
    ] = None,
) -> None:
    """Train or fine-tune a Llama-family model on a text."""
    ranks = count_ranks(nproc, default=tp * pp)
    check_layout(ranks, tp, pp, sp)
    check_integer("--steps", steps)
    check_integer("--seq-len", seq_len)
    check_integer("--seed", seed, 0)
    check_integer("--batch", batch, ranks // (tp * pp))
    check_integer("--micro-batch", 1 if micro_batch is None else micro_batch)
    check_number("--lr", lr or 0)
    check_number("--clip", 1 if clip is None else clip, bounds="()")
    check_device(device)
    check_choice("--precision", precision, PRECISIONS)
    check_choice("--engine", engine or "eager", ("graph", "eager"))
    check_choice("--zero", zero, range(4))
    features = {"auto_parallel": auto_parallel, "graph": engine == "graph", "compile": compile}
    for feature, wanted in features.items():
        if wanted:
            registry.require(feature, device or "cpu")
    if sp and seq_len % tp:
        raise SetupError(f"--seq-len is {seq_len}; with --sp it must be a multiple of --tp {tp}.")
    if precision != "fp8" and fp8_scaling == (context.default_map or {}).get("fp8_scaling"):
        fp8_scaling = None
    if fp8_scaling and precision != "fp8":
        raise SetupError(f"--fp8-scaling needs --precision fp8, but that is {precision}.")
    recipe = polymp.FP8(fp8_scaling) if fp8_scaling else None  # type: ignore[arg-type]
    rate_schedule = _schedule(schedule, warmup, steps)
    options.check_output("--log", log, [data])
    if tensorboard:
        import_extra("tensorboard", "tensorboard")
        options.check_folder("--tensorboard", tensorboard)
    resumed_step = Manifest.read(resume).step if resume else 0
    if steps < resumed_step:
        raise SetupError(f"--steps is {steps}, but {resume} is at step {resumed_step} already.")
    check_saving(out, save_every, keep, resume)
    files = ModelFiles.find(model, with_weights=resume is None)
    lr = (2e-5 if files.weights else 1e-3) if lr is None else lr
    files.config.check_tensor_parallel(tp)
    files.config.check_pipeline(pp)
    dp = ranks // (tp * pp)
    if is_surely_cpu(device):
        tokens_a_pass = min(micro_batch or batch, batch // dp) * seq_len
        Footprint(ranks_here(ranks), dp, tp, pp, zero, True, tokens_a_pass).check(files.config)
    corpus = Corpus.read(data, files.encoder, files.config.vocab_size)
    windows = TrainingWindows(corpus.tokens, seq_len, seed, corpus.name)
    become_ranks(ranks, corpus)

    mesh = polymp.init(seed=seed, tp=tp, pp=pp, sequence_parallel=sp, device=device)
    shared = {f"--{name}".replace("_", "-"): context.params[name] for name in _ON_EVERY_RANK}
    check_same(mesh.world_group, {**shared, "the text's sha256": corpus.digest, "--out": bool(out)})
    with mesh.random.without_initial_weights() if resume else contextlib.nullcontext():
        llama = models.load_llama(files)
    trainer = polymp.Trainer(
        llama,
        models.next_token_loss,
        optimizer=polymp.AdamW(lr),
        schedule=rate_schedule,
        precision=precision,
        fp8=recipe,
        fp8_reduce=fp8_reduce,
        micro_batch_size=micro_batch,
        count_fn=models.count_tokens,
        max_grad_norm=clip,
        zero=zero,
        recompute=recompute,
        compile="auto" if compile is None else compile,
        auto_parallel=auto_parallel,
        engine=engine,  # type: ignore[arg-type]
    )
    resolved = {"data": data and str(data.resolve()), "model": files.source or model, "lr": lr}
    flags = {name: context.params[name] for name in REMEMBERED} | resolved
    digest = corpus.digest
    before = trainer.load(resume).extra if resume else {}
    seen, first = before.get("sequences", trainer.steps * batch), trainer.steps + 1
    saver = Saver(out, save_every, keep, steps) if out else None
    with Report(first, steps, log, tensorboard, silent=mesh.rank > 0) as report:
        report.notice(f"Text: {corpus.name}, {len(corpus.tokens):,} tokens, sha256 {digest}")
        if resume:
            report.notice(f"Resumed from step {trainer.steps}: {resume}")
        if before.get("text", digest) != digest:
            report.notice(f"The run so far had another text, with sha256 {before['text']}.")
        if first > steps:
            report.notice("That is the last step. Raise --steps to train on.")
        for step in range(first, steps + 1):
            started = time.perf_counter()
            result = trainer.step(windows.batch(seen, batch, mesh.dp_rank, mesh.dp_size))
            seen += batch
            report.step(step, result, time.perf_counter() - started)
            if step == first:
                report.plan(trainer.plan())
            extra = {"flags": flags, "text": digest, "sequences": seen}
            if saver and (path := saver.after_step(trainer, extra)):
                report.notice(f"Saved step {step}: {path}")
                if saver.stopped_by:
                    break
    if saver and trainer.steps < steps:
        mesh.world_group.barrier()  # so that rank 0 has had its say
        raise typer.Exit(128 + saver.stopped_by)


def _schedule(kind: str, warmup: int, steps: int) -> polymp.Schedule:
    check_choice("--schedule", kind, ("constant", "linear", "cosine", "step"))
    check_integer("--warmup", warmup, 0)
    if kind == "constant":
        return polymp.Schedule(warmup_steps=warmup)
    if warmup >= steps:
        raise SetupError(f"--warmup is {warmup}; it must be below --steps, which is {steps}.")
    if kind == "step":  # to a tenth after each third
        return polymp.Schedule(
            "step", warmup_steps=warmup, step_size=math.ceil((steps - warmup) / 3)
        )
    return polymp.Schedule(kind, warmup_steps=warmup, total_steps=steps)  # type: ignore[arg-type]
