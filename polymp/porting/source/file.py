"""The whole source file of a ported model."""

from __future__ import annotations

import ast

from polymp.porting.program import Program
from polymp.porting.source.classes import Classes
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.wrapping import wrapped

_DOCSTRING = '''"""{model}, ported by polymp. It runs on every backend.

`load(folder)` returns it with the ported weights and constants, which the constructors leave at
their initial values, at 1 or at 0.
"""'''

_HELPERS = {
    "given": '''def given(**values):
    """Return the outputs that were computed."""
    return Outputs({key: value for key, value in values.items() if value is not None})''',
    "Outputs": '''class Outputs(dict):
    """A dict whose keys are also attributes, and whose values can be taken by position."""

    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __getitem__(self, key):
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]''',
    "require": """def require(holds, condition):
    if not holds:
        raise polymp.SetupError(f'The port holds only where {condition}.')""",
    "named_tuple": """@functools.cache
def named_tuple(*fields):
    return collections.namedtuple('Result', fields, rename=True)""",
}

_LOAD = '''def load(folder):
    """Return the model, filled from the folder that it was ported to."""
    return polymp.load_model(folder, model_class={model})'''


def source_of(program: Program) -> str:
    """Return a Python module that defines the program's model, and `load(folder)` to make one.

    Raises:
        SetupError: An argument of the model has a name that the source cannot use.
    """
    definitions = Classes(Tree(program)).definitions
    model = [*definitions][-1]
    parts = [
        "\n".join(p for line in lines for p in wrapped(line)) for lines in definitions.values()
    ]
    parts.append(_LOAD.format(model=model))
    used = _names_in(*parts)
    for name, helper in _HELPERS.items():
        if name in used:
            parts.insert(0, helper)
            used |= _names_in(helper)
    standard = [f"import {name}\n" for name in ("collections", "functools", "math") if name in used]
    own = ", ".join(name for name in ("nn", "ops") if name in used)
    imports = "".join(
        [*standard, "\n" * bool(standard), f"import polymp\nfrom polymp import {own}"]
    )
    return "\n\n\n".join([f"{_DOCSTRING.format(model=model)}\n\n{imports}", *parts]) + "\n"


def _names_in(*sources: str) -> set[str]:
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return {node.id for node in nodes if isinstance(node, ast.Name)}
