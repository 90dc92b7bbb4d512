"""Edits to a compiled job, so that its gradient norm is accurate and can be read.

They rely on the operators that OneFlow generates for clipping, which are not public.
"""

from __future__ import annotations

from typing import Any

import oneflow as flow

from polymp_oneflow.graph.job_editor import JobEditor

GRADIENT_NORM = "polymp-GradientNorm"


def expose_norm(editor: JobEditor) -> None:
    """Make a job store its gradient norm in a variable, since a graph has no way to return it."""
    for name, operator in list(editor.operators.items()):
        if "GlobalNorm-MultiReduceSumPowAbs" in name and editor.on_cpu:
            _sum_in_float64(editor, operator)
    norm = next(op for name, op in editor.operators.items() if "GlobalNorm-GlobalPow" in name)
    variable = editor.add_variable(norm, GRADIENT_NORM, shape=[])
    inputs = {"ref": [variable], "value": norm.user_conf.output["out"].s}
    editor.add_operator(norm, "assign", inputs, output=None)


def _sum_in_float64(editor: JobEditor, total: Any) -> None:
    """Replace the operator that sums the gradients' squares with one that uses float64.

    The CPU kernel adds all squares to one float32, which loses 1e-3 at a million of them.
    """
    sums = []
    for gradient in total.user_conf.input["x"].s:
        wide = editor.cast(total, gradient, flow.float64)
        squares = editor.add_operator(total, "multi_reduce_sum_pow_abs", {"x": [wide]}, "y")
        squares.user_conf.attr["p"].at_float = 2
        sums.append(editor.cast(total, f"{squares.name}/y_0", flow.float32))
    if len(sums) > 1:
        sums = [f"{editor.add_operator(total, 'add_n', {'in': sums}, 'out').name}/out_0"]
    editor.replace(total, total.user_conf.output["y"].s[0], sums[0])
