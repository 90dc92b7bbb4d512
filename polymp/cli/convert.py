"""`polymp convert`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import polymp
from polymp.checkpoint import folders
from polymp.checkpoint.manifest import Manifest
from polymp.cli import factories
from polymp.errors import SetupError, printable
from polymp.lora import files as adapters
from polymp.models import export, hub
from polymp.models.families import FAMILIES
from polymp.native import walking
from polymp.support import storage
from polymp.weight_files import files
from polymp.weight_files.convert import entries_of
from polymp.weight_files.hub import download_weights, is_id
from polymp.weight_files.load import frozen_notice, load_file, unknown_layout
from polymp.weight_files.report import WeightReport
from polymp.weight_files.save import converted
from polymp.weights import rules

_HUGGING_FACE = ("hf", "huggingface")
Patterns = list[str] | None


def convert(
    source: Annotated[
        Path, typer.Argument(help="Weights, a checkpoint, a run's folder or a hub id.")
    ],
    destination: Annotated[Path, typer.Argument(help="The file or folder to write.")],
    to: Annotated[
        str | None,
        typer.Option(help="torch, paddle, oneflow, hf or peft.", show_default="by the ending"),
    ] = None,
    from_: Annotated[
        str | None,
        typer.Option("--from", help="Whose layout the source has.", show_default="by its format"),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="FILE.py:FUNCTION, which builds the model, for its layer types."),
    ] = None,
    linear: Annotated[Patterns, typer.Option(help="Without --model: linear layers.")] = None,
    keep: Annotated[Patterns, typer.Option(help="Without --model: other matrices.")] = None,
    rename: Annotated[Patterns, typer.Option(help="REGEX=NEW, for the names written.")] = None,
    dtype: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the destination.")
    ] = False,
) -> None:
    """Turn weights or a checkpoint into another framework's files, or a Hugging Face folder."""
    for rule in rename or ():
        if "=" not in rule:
            raise SetupError(f"--rename is {rule!r}; it must be REGEX=NEW.")
    renames = {old: new for old, _, new in (rule.rpartition("=") for rule in rename or ())}
    exports = str(to).lower() in _HUGGING_FACE
    if str(to).lower() == "peft":
        if model or linear or keep or rename or dtype:
            raise SetupError("--to peft goes with no other flag than --overwrite.")
        _export_adapter(source, destination, overwrite)
        return
    target = rules.NEUTRAL if exports else files.framework_for(destination, to)
    if model and (exports or linear or keep):
        raise SetupError("--model goes with none of --linear, --keep and --to hf.")
    if destination.resolve() in source.resolve().parents:
        raise SetupError(f"{destination} holds the source. Choose another name.")
    if _has_adapter(source):  # half precision would round much of its effect away
        (file, source), dtype = _with_merged_adapter(source), dtype or "fp32"
    else:
        file, source = _opened(source)
    file.set_framework(from_, "--from")
    file.check_readable("Make them plain tensors in their framework, and save them again.")
    if file.left_out and not model:
        print(f"polymp: {printable(frozen_notice(file))}", file=sys.stderr)
    if file.left_out and exports:
        raise SetupError(
            "--to hf needs all of the weights. Save the checkpoint with the frozen ones."
        )
    if model:
        built = factories.call(model, "--model")
        walking.check_module(built)
        print(f"Read: {load_file(built, file)}", file=sys.stderr)
        options: dict[str, Any] = {"dtype": dtype, "rename": renames, "overwrite": overwrite}
        report = polymp.save_weights(built, destination, target, **options)
    else:
        config, report = _llama_config(file, source), WeightReport()
        if exports and config is None:
            raise SetupError(
                f"--to hf needs a model of {', '.join(FAMILIES)}, but {source} describes none."
            )
        kinds = dict.fromkeys(linear or (), "linear") | dict.fromkeys(keep or (), "plain")
        if config and not file.kinds:
            has_head = any(name.endswith("lm_head.weight") for name in file.tensors)
            kinds |= export.LAYER_KINDS | ({"lm_head": "linear"} if has_head else {})
        tensors = entries_of(file, target, kinds)
        turned = [each.name for each, _, _ in tensors if each.kind in ("linear", "attention")]
        if file.is_layout_assumed and turned and not config:
            raise unknown_layout(file, rules.unlike(file.framework)[0], turned)
        if exports and config:
            # Each rule must match something, so with rules all tensors go at once.
            batches = [tensors] if renames else [[each] for each in tensors]
            arrays = (converted(each, target, report, dtype, renames)[0] for each in batches)
            named = (item for each in arrays for item in each.items())
            folder = hub.tokenizer_folder(file.checkpoint) if file.checkpoint else source
            companions = hub.companions_in(folder)
            export.export_llama(destination, named, len(tensors), config, companions, overwrite)
        else:
            whole, layer_kinds = converted(tensors, target, report, dtype, renames)
            files.write_weights(destination, whole, target, layer_kinds, overwrite)
    print(printable(f"{file.origin} to {destination}:"), report)


def _has_adapter(source: Path) -> bool:
    if folders.holds_checkpoint(source):
        return "lora" in Manifest.read(folders.find(source)).model
    return (source / adapters.PEFT_CONFIG).exists() and not hub.has_own_weights(source)


def _with_merged_adapter(source: Path) -> tuple[files.WeightFile, Path]:
    """Open a model with an adapter as a plain one, and return it with its tokenizer's folder."""
    found = hub.ModelFiles.find(source)
    assert found.adapter is not None
    described = {"model": {"config": found.settings}, "checkpoint": None, "kinds": {}}
    file = replace(adapters.merged(found.open_weights(), found.adapter), **described)  # type: ignore[arg-type]
    file.origin = str(source)
    return file, found.folder or source


def _export_adapter(source: Path, destination: Path, overwrite: bool) -> None:
    found = hub.ModelFiles.find(source)
    if found.adapter is None:
        raise SetupError(f"--to peft needs a run of --lora, but {source} has no adapter.")
    if not (found.base and hub.has_own_weights(hub.model_folder(found.base, with_weights=True))):
        raise SetupError(
            f"{source} adapts weights that are in no Hugging Face folder, so peft could not load "
            "them. --to hf writes the merged model."
        )
    companions, weights = hub.companions_in(found.folder), found.open_weights()
    adapters.write_peft(
        destination, found.adapter, weights, companions, overwrite, hub.COMPANION_FILES
    )
    print(
        printable(f"{source} to {destination}: the adapters of {len(found.adapter.layers)} layers")
    )


def _opened(source: Path) -> tuple[files.WeightFile, Path]:
    """Open the source, and return it with its local path, which for a hub id is in the cache."""
    if not is_id(name := str(source)):
        return files.open_weights(source), source
    file = files.open_weights(download_weights(name))
    file.origin = name
    return file, hub.model_folder(name, with_weights=False)


def _llama_config(file: files.WeightFile, source: Path) -> dict[str, Any] | None:
    """Return the source's Hugging Face config, or None if it does not describe a Llama."""
    config = file.model.get("config")
    if config is None and (source / "config.json").is_file():
        config = storage.read_json(source / "config.json")
    is_llama = isinstance(config, dict) and str(config.get("model_type")) in FAMILIES
    return config if is_llama else None
