"""Finding the line of the model's code behind a node of an export."""

from __future__ import annotations

import inspect
import re
import traceback
from contextlib import AbstractContextManager

from torch.fx import Node
from torch.fx.traceback import annotate

from polymp.porting.capture.refusals import users_line

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LINE = "polymp line"


def noting_the_line() -> AbstractContextManager[object]:
    """Note the model's running line on new nodes. Export's own stacks skip helper functions."""
    frames = traceback.walk_stack(inspect.currentframe())
    return annotate({_LINE: users_line((each.f_code.co_filename, line) for each, line in frames)})


def line_of_node(node: Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    noted = node.meta.get("custom", {}).get(_LINE)
    return noted or users_line((file, int(line)) for file, line in reversed(frames))
