"""`polymp port`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from polymp.cli import factories
from polymp.errors import SetupError, printable
from polymp.interfaces.types import Module
from polymp.native.arrays import tensor
from polymp.porting import pretrained, sample
from polymp.porting.building import build
from polymp.porting.folder import Capture, ModelFolder, check_destination
from polymp.porting.formats import model_formats
from polymp.porting.saving import (
    PortReport,
    captured,
    report_of,
    tracer_class,
    whole_module,
    written,
)
from polymp.porting.source import source_of
from polymp.registry import backend
from polymp.support import storage

_Call = tuple[Module, tuple[Any, ...], Mapping[str, Any]]


def port(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A transformers hub id or folder; FILE.py:FUNCTION, which returns a PyTorch or "
            "Paddle model and example inputs; or the inference.json of a saved Paddle model."
        ),
    ] = None,
    folder: Annotated[Path | None, typer.Argument(help="The folder to write.")] = None,
    python: Annotated[
        Path | None, typer.Option(help="Also write the model as source on polymp.nn, to this file.")
    ] = None,
    check: Annotated[
        Path | None, typer.Option(help="Instead, run this ported folder's sample on this backend.")
    ] = None,
    evaluation_only: Annotated[
        bool, typer.Option("--evaluation-only", help="Leave training mode out of the port.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier port and its source.")
    ] = False,
) -> None:
    """Port a model to a folder that loads on every backend, and prove the port right."""
    if model and folder and not check:
        _check_source_file(python, folder, overwrite, Path(model.rpartition(":")[0]))
        check_destination(folder, overwrite)
        report = written(_captured(model, evaluation_only), folder, overwrite, _announce)
    elif check and not model:
        _check_source_file(python, folder := check, overwrite)
        report = _checked(folder)
    else:
        raise SetupError("Give either MODEL and FOLDER, or --check FOLDER.")
    print(report, flush=True)
    if python:
        _announce(f"Writing {python}")
        text = source_of(ModelFolder(folder).program)
        with storage.atomic_output(python, overwrite) as draft:
            draft.write_text(text, encoding="utf-8")


def _announce(stage: str) -> None:
    print(printable(stage), file=sys.stderr, flush=True)


def _check_source_file(file: Path | None, folder: Path, overwrite: bool, *inputs: Path) -> None:
    """Refuse a bad --python now, and not after minutes of capturing."""
    if file is None:
        return
    if file.is_dir() or folder.resolve() in (file.resolve(), *file.resolve().parents):
        raise SetupError(f"--python is {file}; it must name a file outside {folder}.")
    if any(file.resolve() == each.resolve() for each in inputs):
        raise SetupError(f"--python is {file}, which builds the original. Choose another name.")
    if file.exists() and not overwrite:
        raise SetupError(f"{file} exists. Choose another name, or pass --overwrite.")


def _captured(source: str, evaluation_only: bool) -> Capture:
    path = Path(source).expanduser()
    if saved := next((each for each in model_formats() if each.recognises(path)), None):
        _announce(f"Reading {source}")
        return saved.read(path)
    tracer_class()  # refuses a backend without one, before anything slow
    _announce(f"Loading {source}")
    if ".py:" in source or (source.endswith(".py") and path.is_file()):
        model, args, kwargs = _from_factory(source)
        return captured(whole_module(model), args, kwargs, evaluation_only, _announce)
    model = pretrained.load(source)
    companions = pretrained.companions_of(model, source)
    example = {key: tensor(x, device="cpu") for key, x in pretrained.example_for(model).items()}
    return replace(captured(model, (), example, evaluation_only, _announce), companions=companions)


def _from_factory(factory: str) -> _Call:
    match result := factories.call(factory, "MODEL"):
        case (model, Mapping() as kwargs):
            return model, (), kwargs
        case (model, tuple() | list() as args):
            return model, tuple(args), {}
        case (model, single) if backend().tensors.is_tensor(single):
            return model, (single,), {}
    got = [type(each).__name__ for each in (result if isinstance(result, tuple) else [result])]
    raise SetupError(
        f"{factory} returned ({', '.join(got)}). It must return a model and its example inputs, "
        "which are a tensor, a tuple of arguments or a dict of keyword arguments."
    )


def _checked(folder: Path) -> PortReport:
    opened = ModelFolder(folder)
    signature = opened.program.signature
    gap = sample.check_sample(
        build(opened.program, opened.read), signature, stored := opened.sample()
    )
    outcome = (
        f"On {backend().name}, the sample's outputs differ from the original's by {gap:.1e} of "
        f"their size, where {sample.tolerance_of(stored):.2g} is allowed."
    )
    return report_of(opened.program, [outcome])
