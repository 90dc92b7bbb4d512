"""`polymp convert`."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import polymp
from polymp.checkpoint import folders
from polymp.checkpoint.manifest import ATTACHMENTS, Manifest
from polymp.cli import factories
from polymp.errors import SetupError, printable
from polymp.interfaces.types import Module
from polymp.lora import files as adapters
from polymp.models import export, hub
from polymp.models.families import FAMILIES
from polymp.native import walking
from polymp.native.arrays import exact_array
from polymp.porting.folder import COMPANIONS, PROGRAM, ModelFolder
from polymp.porting.formats import model_formats
from polymp.support import storage
from polymp.weight_files import files
from polymp.weight_files.companions import COMPANION_FILES, companions_in
from polymp.weight_files.convert import entries_of
from polymp.weight_files.hub import download_weights, is_id
from polymp.weight_files.load import frozen_notice, load_file, unknown_layout
from polymp.weight_files.report import WeightReport
from polymp.weight_files.save import converted
from polymp.weights import entries, rules

_HUGGING_FACE = ("hf", "huggingface")
Patterns = list[str] | None


def convert(
    source: Annotated[
        Path, typer.Argument(help="Weights, a checkpoint, a run's folder, a port or a hub id.")
    ],
    destination: Annotated[Path, typer.Argument(help="The file or folder to write.")],
    to: Annotated[
        str | None,
        typer.Option(
            help="torch, paddle, oneflow, hf, peft or paddle-inference.",
            show_default="by the ending",
        ),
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
    saved = next((each for each in model_formats() if each.name == str(to).lower()), None)
    if (saved or str(to).lower() == "peft") and (model or linear or keep or rename or dtype):
        raise SetupError(f"--to {to} goes with no other flag than --overwrite.")
    if saved:
        print(
            printable(f"{source} to {destination}:"),
            *saved.write(ModelFolder(source), destination, overwrite),
            sep="\n  ",
        )
        return
    if str(to).lower() == "peft":
        _export_adapter(source, destination, overwrite)
        return
    target = rules.NEUTRAL if exports else files.framework_for(destination, to)
    if model and (exports or linear or keep):
        raise SetupError("--model goes with none of --linear, --keep and --to hf.")
    if destination.resolve() in source.resolve().parents:
        raise SetupError(f"{destination} holds the source. Choose another name.")
    if not (model or linear or keep or from_) and (port := _loaded_port(source)):
        report = _convert_port(
            *port, destination, None if exports else target, dtype, renames, overwrite
        )
        print(printable(f"{source} to {destination}:"), report)
        return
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
            companions = companions_in(folder)
            export.export_hub_folder(
                destination, named, len(tensors), config, companions, overwrite
            )
        else:
            whole, layer_kinds = converted(tensors, target, report, dtype, renames)
            files.write_weights(destination, whole, target, layer_kinds, overwrite)
    print(printable(f"{file.origin} to {destination}:"), report)


def _loaded_port(source: Path) -> tuple[Module, Path] | None:
    """Load a port or a run of one, and return it with the folder of its other files."""
    if (source / PROGRAM).exists():
        return polymp.load_model(source), source
    if not folders.holds_checkpoint(source):
        return None
    if PROGRAM not in Manifest.read(checkpoint := folders.find(source)).attachments:
        return None
    from polymp.models.pretrained import load_language_model  # importing it binds the backend

    model = load_language_model(found := hub.ModelFiles.find(source))
    return polymp.merge_lora(model) if found.adapter else model, checkpoint / ATTACHMENTS


def _convert_port(
    model: Module,
    folder: Path,
    destination: Path,
    target: str | None,
    dtype: str | None,
    renames: dict[str, str],
    overwrite: bool,
) -> WeightReport:
    """Write its weights for the framework `target`, or else a Hugging Face folder."""
    if target:
        return polymp.save_weights(
            model, destination, target, dtype=dtype, rename=renames, overwrite=overwrite
        )
    companions, report = companions_in(folder, COMPANIONS), WeightReport()
    if companions.pop("config.json", None) is None:
        raise SetupError(f"--to hf needs the port of a hub model, but {folder} has no config.json.")
    firsts = (each[0] for each in entries.by_tensor(entries.describe(model)).values())
    tensors = [(each, each.layer_form, exact_array(each.slot.tensor)) for each in firsts]
    arrays = converted(tensors, rules.NEUTRAL, report, dtype, renames)[0]
    config = storage.read_json(folder / "config.json")
    export.export_hub_folder(
        destination, arrays.items(), len(arrays), config, companions, overwrite
    )
    return report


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
    companions, weights = companions_in(found.folder), found.open_weights()
    adapters.write_peft(destination, found.adapter, weights, companions, overwrite, COMPANION_FILES)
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
