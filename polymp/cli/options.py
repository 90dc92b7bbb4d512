"""Flags that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

Model = Annotated[str, typer.Option(help='"tiny", a Hugging Face folder, or a hub id.')]
Precision = Annotated[str, typer.Option(help="fp32, bf16, fp16 or fp8.")]
Nproc = Annotated[
    int | None, typer.Option(help="How many ranks to start.", show_default="as the layout needs")
]
Tp = Annotated[int, typer.Option(help="Tensor-parallel ranks.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda.", show_default="cuda, if present")]
