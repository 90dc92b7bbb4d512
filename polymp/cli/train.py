"""`polymp train`."""

from __future__ import annotations

import contextlib
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

import polymp
from polymp import registry
from polymp.cli import options
from polymp.cli.checkpoints import Saver, check_one_run, check_saving, new_run
from polymp.cli.console import surviving_lost_streams
from polymp.cli.inputs import Inputs, given_length
from polymp.cli.launch import become_ranks, count_ranks, ranks_here
from polymp.cli.logs import check_is_log
from polymp.cli.report import Report
from polymp.cli.resuming import (
    Resume,
    flags_to_store,
    is_given,
    layout_flags,
    recall_flags,
    with_adapter,
)
from polymp.cli.run_lock import locked
from polymp.cli.training_loop import TrainingLoop
from polymp.comparing.recording import recorder
from polymp.data import batches
from polymp.distributed import environment
from polymp.distributed.mesh import check_device, check_layout
from polymp.distributed.messages import check_same
from polymp.errors import (
    PolympError,
    SetupError,
    check_choice,
    check_integer,
    check_number,
    import_extra,
)
from polymp.models.memory import Footprint, is_surely_cpu
from polymp.numerics.policy import PRECISIONS
from polymp.support.cpu import keep_freed_memory

# Nodes may be given different flags. The trainer compares its own settings.
_ON_EVERY_RANK = ("steps", "epochs", "batch", "seq_len", "seed", "save_every", "eval_every")


def train(
    context: typer.Context,
    data: Annotated[
        Path | None, typer.Option(help=options.DATA, show_default="Python's help topics")
    ] = None,
    val_data: Annotated[
        Path | None, typer.Option(help="Data of the same kinds, for the validation loss.")
    ] = None,
    eval_every: Annotated[
        int | None,
        typer.Option(help="Steps between validations.", show_default="at the start and the end"),
    ] = None,
    model: options.Model = "tiny",
    lora: Annotated[
        int | None, typer.Option(help="Train only low-rank adapters, of this rank.", metavar="RANK")
    ] = None,
    steps: Annotated[int, typer.Option(help="The step to end on.")] = 100,
    epochs: Annotated[
        float | None, typer.Option(help="Instead, end after this many passes over the data.")
    ] = None,
    batch: Annotated[int, typer.Option(help="Sequences per step, over all ranks.")] = 12,
    micro_batch: Annotated[
        int | None, typer.Option(help="Sequences per rank and pass.", show_default="one pass")
    ] = None,
    seq_len: Annotated[int, typer.Option(help=options.SEQ_LEN)] = 64,
    lr: Annotated[
        float | None,
        typer.Option(
            help="AdamW's rate.", show_default="1e-3; if pretrained 2e-5, or 2e-4 with LoRA"
        ),
    ] = None,
    weight_decay: Annotated[float, typer.Option(help="AdamW's decoupled decay.")] = 0.01,
    optimizer_bits: Annotated[int, typer.Option(help="The width of its state: 32 or 8.")] = 32,
    schedule: Annotated[str, typer.Option(help="constant, linear, cosine or step.")] = "constant",
    warmup: Annotated[int, typer.Option(help="Steps of linear warm-up.")] = 0,
    clip: Annotated[float | None, typer.Option(help="Clip gradients to this norm.")] = None,
    seed: Annotated[int, typer.Option(help="Decides fresh weights and the data order.")] = 0,
    precision: options.Precision = "fp32",
    fp8_scaling: Annotated[
        str | None, typer.Option(help="delayed or current.", show_default="delayed")
    ] = None,
    fp8_reduce: Annotated[
        bool,
        typer.Option("--fp8-reduce/--no-fp8-reduce", help="Send gradients between ranks as FP8."),
    ] = False,
    nproc: options.Nproc = None,
    tp: options.Tp = 1,
    sp: Annotated[bool, typer.Option("--sp", help="Sequence parallel, with --tp.")] = False,
    pp: Annotated[int, typer.Option(help="Pipeline stages.")] = 1,
    zero: Annotated[int, typer.Option(help="The ZeRO stage, 0 to 3.")] = 0,
    recompute: Annotated[
        bool, typer.Option("--recompute/--no-recompute", help="Recompute each layer's activations.")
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
    out: Annotated[
        Path | None,
        typer.Option(help="Save checkpoints here.", show_default="the resumed run, or under runs/"),
    ] = None,
    no_save: Annotated[bool, typer.Option("--no-save", help="Write no checkpoint.")] = False,
    save_every: Annotated[
        int | None, typer.Option(help="Steps between checkpoints.", show_default="only the last")
    ] = None,
    keep: Annotated[int, typer.Option(help="How many periodic checkpoints stay; 0 for all.")] = 3,
    resume: Annotated[
        Path | None,
        typer.Option(
            help="A run's folder or one checkpoint. Its flags are the defaults.",
            is_eager=True,
            callback=recall_flags,
        ),
    ] = None,
) -> None:
    """Train or fine-tune a Llama, Mistral or Qwen on chats or a text."""
    nproc, tp, sp, pp = layout_flags(context)
    resumed = Resume(resume) if resume else None
    out = out or (resumed.own_run if resumed and not no_save else None)
    if resumed and not resumed.was_saved_in(out):  # a branch must not write to its run's logs
        log = log if is_given(context, "log") else None
        tensorboard = tensorboard if is_given(context, "tensorboard") else None
    if no_save and not is_given(context, "save_every"):
        save_every = None
    ranks = count_ranks(nproc, default=tp * pp)
    check_layout(ranks, tp, pp, sp)
    check_integer("--steps", steps)
    check_integer("--seq-len", seq_len)
    check_integer("--seed", seed, 0)
    check_integer("--batch", batch, ranks // (tp * pp))
    check_integer("--micro-batch", 1 if micro_batch is None else micro_batch)
    check_integer("--lora", 1 if lora is None else lora)
    check_number("--epochs", 1 if epochs is None else epochs, bounds="()")
    if epochs and is_given(context, "steps"):
        raise SetupError("Give either --epochs or --steps.")
    check_number("--lr", lr or 0)
    check_number("--weight-decay", weight_decay)
    check_choice("--optimizer-bits", optimizer_bits, (8, 32))
    check_number("--clip", 1 if clip is None else clip, bounds="()")
    check_device(device)
    check_choice("--precision", precision, PRECISIONS)
    check_choice("--engine", engine or "eager", ("graph", "eager"))
    check_choice("--zero", zero, range(4))
    features = {"auto_parallel": auto_parallel, "graph": engine == "graph", "compile": compile}
    for feature, wanted in features.items():
        if wanted:
            registry.require(feature, device or "cpu")
    if precision != "fp8" and not is_given(context, "fp8_scaling"):
        fp8_scaling = None
    if fp8_scaling and precision != "fp8":
        raise SetupError(f"--fp8-scaling needs --precision fp8, but that is {precision}.")
    recipe = polymp.FP8(fp8_scaling) if fp8_scaling else None  # type: ignore[arg-type]
    _schedule(schedule, warmup, sys.maxsize if epochs else steps)  # before the data is read
    if eval_every is not None:
        check_integer("--eval-every", eval_every)
        if val_data is None:
            raise SetupError("--eval-every needs --val-data, the data to validate on.")
    options.check_output("--log", log, [data, val_data])
    check_is_log(log)
    if tensorboard:
        import_extra("tensorboard", "tensorboard")
        options.check_folder("--tensorboard", tensorboard)
    check_saving(out, not no_save, save_every, keep)
    context.with_resource(surviving_lost_streams())
    context.with_resource(locked(out, is_first_rank=environment.rank() == 0))
    if out:
        check_one_run(out, resumed.latest if resumed else None)

    is_own_model = resumed and not is_given(context, "model")
    needs_weights = resumed is None or bool(resumed.manifest.frozen)
    inputs = Inputs(str(resumed.path) if resumed and is_own_model else model, needs_weights)
    files, dp = with_adapter(inputs, lora, resumed), ranks // (tp * pp)
    lora = files.adapter.rank if files.adapter else lora
    if resumed and not is_own_model:
        resumed.check_same_model(inputs)
    lr = ((2e-4 if lora else 2e-5) if files.weights else 1e-3) if lr is None else lr
    files.config.check_tensor_parallel(tp)
    files.config.check_pipeline(pp)

    def check_memory(length: int) -> None:
        if is_surely_cpu(device):
            tokens_a_pass = min(micro_batch or batch, batch // dp) * length
            layout = ranks_here(ranks), dp, tp, pp, zero
            Footprint(*layout, True, tokens_a_pass, lora, optimizer_bits).check(files.config)

    check_memory(1)  # before reading the data, which may take long
    outputs, cut_at = [log, tensorboard, out], given_length(context)
    corpora = {"Text": inputs.read(data, cut_at, [*outputs, val_data], "train")}
    if val_data:
        corpora["Validation"] = inputs.read(val_data, cut_at, [*outputs, data], "validation")
    if resumed and data and not is_given(context, "data"):
        resumed.check_same_data("text", "--data", corpora["Text"])
    if resumed and val_data and not is_given(context, "val_data"):
        resumed.check_same_data("validation", "--val-data", corpora["Validation"])
    if sp and seq_len % tp and any(corpus.bounds is None for corpus in corpora.values()):
        raise SetupError(f"--seq-len is {seq_len}; with --sp it must be a multiple of --tp {tp}.")
    # FP8 products take rows in sixteens.
    shape = seq_len, math.lcm(tp if sp else 1, 16 if precision == "fp8" else 1)
    # How chats are packed depends on the layout, and traces of two layouts must be comparable.
    packs = not files.is_port
    training = batches.for_training(
        corpora["Text"], *shape, packs=packs and not recorder.requested()
    )
    validation = batches.for_evaluation(corpora["Validation"], *shape, packs) if val_data else None
    check_memory(len(corpora["Text"].tokens) // training.count)
    steps = math.ceil(epochs * training.count / batch) if epochs else steps
    if resumed and steps < (reached := resumed.manifest.step):
        raise SetupError(f"The run would end on step {steps}, but {resumed.path} is at {reached}.")
    rate_schedule = _schedule(schedule, warmup, steps)
    become_ranks(ranks, *corpora.values())

    mesh = polymp.init(seed=seed, tp=tp, pp=pp, sequence_parallel=sp, device=device)
    shared = {f"--{name}".replace("_", "-"): context.params[name] for name in _ON_EVERY_RANK}
    digests = {role.lower(): corpus.digest for role, corpus in corpora.items()}
    shared["the text's sha256"], shared["--out"] = digests["text"], bool(out)
    shared["the validation data's sha256"], shared["--no-save"] = digests.get("validation"), no_save
    shared["the tokenizer's sha256"] = digests["tokenizer"] = inputs.tokenizer.digest
    check_same(mesh.world_group, shared)
    report = context.with_resource(Report(steps, silent=mesh.rank > 0))
    if not (out or no_save):
        out = context.with_resource(new_run())
        report.notice(f"The run is saved in {out}")
    for notice in inputs.notices if model != "tiny" else ():
        report.notice(notice)
    for role, corpus in corpora.items():
        for notice in (f"{role}: {corpus}", *corpus.notices):
            report.notice(notice)
    from polymp.models import pretrained  # importing it binds the backend

    with (
        mesh.random.without_initial_weights() if resume else contextlib.nullcontext(),
        contextlib.nullcontext() if files.is_port else polymp.deferred_weights(),
    ):
        network = pretrained.load_language_model(files)
        if lora and not files.adapter:
            polymp.add_lora(network, lora)
    network.train()  # a port is saved in evaluation mode
    network.companions |= files.also_ending_at(corpora["Text"].end_of_turn)
    has_chats = isinstance(training, batches.Chats)
    if has_chats and mesh.device == "cpu" and not (compile or auto_parallel):
        # On a CPU a graph is no faster, and keeps every activation, once for each length of row.
        engine = engine or "eager"
    trainer = polymp.Trainer(
        network,
        pretrained.loss_for(files),
        optimizer=polymp.AdamW(lr, weight_decay=weight_decay, state_bits=optimizer_bits),
        schedule=rate_schedule,
        precision=precision,
        fp8=recipe,
        fp8_reduce=fp8_reduce,
        micro_batch_size=micro_batch,
        max_grad_norm=clip,
        zero=zero,
        recompute=recompute,
        compile="auto" if compile is None else compile,
        replay=False if has_chats else None,  # it needs one shape
        auto_parallel=auto_parallel,
        engine=engine,  # type: ignore[arg-type]
    )
    before = resumed.load(trainer, out, report.notice) if resumed else {}
    if before.get("text", digests["text"]) != digests["text"]:
        report.notice(f"The run so far had another text, with sha256 {before['text']}.")
    if trainer.steps >= steps:
        report.notice("That is the last step. Raise --steps to train on.")
    layout = {"nproc": nproc, "tp": tp, "sp": sp, "pp": pp}
    paths = {"out": out, "log": log, "tensorboard": tensorboard}
    decided = {"lr": lr, "seq_len": cut_at, "fp8_scaling": fp8_scaling, "lora": lora}
    decided |= {"steps": steps, "epochs": None}
    flags = flags_to_store(context, **layout, **paths, **decided)
    extra = {"flags": flags, **digests}
    saver = Saver(out, save_every, keep, steps, include_frozen=not files.base) if out else None
    report.begin(trainer.steps + 1, log, tensorboard)
    for_graph = trainer.plan()["engine"] == "graph"
    batching = batches.Batching(batch, mesh.dp_rank, mesh.dp_size, micro_batch, for_graph)
    loop = TrainingLoop(trainer, training, validation, saver, batching, seed, steps, eval_every)
    if mesh.device == "cpu":
        keep_freed_memory()
    loop.run(report, before.get("sequences", trainer.steps * batch), extra)
    if saver and trainer.steps < steps:
        mesh.world_group.barrier()  # so that rank 0 has had its say
        raise typer.Exit(128 + saver.stopped_by)
    if report.failures:
        raise PolympError(f"The run has reached its last step, but {' '.join(report.failures)}")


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
