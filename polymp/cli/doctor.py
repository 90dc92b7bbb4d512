"""`polymp doctor`."""

from __future__ import annotations

import platform
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

import polymp
from polymp import registry
from polymp.errors import SetupError
from polymp.interfaces.backend import BackendSpec
from polymp.interfaces.capabilities import FEATURES
from polymp.launch import interpreters


def doctor(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Only the capability tables.")
    ] = False,
) -> None:
    """Show the backends, what each can do here, and how to mend a broken install."""
    if markdown:
        print(capability_page())
        return
    console = Console(highlight=False, markup=False)
    console.print(f"polymp {polymp.__version__}, Python {platform.python_version()}")
    working = {spec.name for spec in registry.specs().values() if _examine(spec, console)}
    chosen = registry.selected().name
    console.print(f"\nSelected: {chosen}")
    if chosen not in working:
        raise typer.Exit(2)


def _examine(spec: BackendSpec, console: Console) -> bool:
    """Print a backend's version and capabilities, or its fault, and return whether it works."""
    try:
        version, device = interpreters.probe(spec)
    except SetupError as error:
        console.print(f"\n{spec.name}: {error}", soft_wrap=True)
        return False
    console.print(f"\n{spec.name} {version} on {device}", style="bold")
    table = Table("Feature", "Support", "Reason", box=None)
    capabilities = spec.capabilities(device.partition(":")[0])
    for feature in FEATURES:
        table.add_row(feature, capabilities[feature].support, capabilities[feature].reason)
    console.print(table)
    return True


def capability_page() -> str:
    """Return every registered backend's capabilities as the manual's Markdown tables."""
    lines, specs = [], registry.specs().values()
    for device in ("cpu", "cuda"):
        lines += [
            f"## On {device.upper()}",
            "",
            "| Feature | " + " | ".join(s.name for s in specs) + " |",
        ]
        lines.append("|---" * (len(specs) + 1) + "|")
        for feature, meaning in FEATURES.items():
            declared = (spec.capabilities(device)[feature] for spec in specs)
            cells = " | ".join(
                f"**{capability.support}**. {capability.reason}" for capability in declared
            )
            lines.append(f"| `{feature}`: {meaning} | {cells} |")
        lines.append("")
    return "\n".join(lines).rstrip()
