"""Running a Jinja template that came with a model, and so is a stranger's code."""

from __future__ import annotations

import contextlib
import json
import signal
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from polymp.errors import import_extra
from polymp.support.storage import reason_of

SECONDS = 10
CHARACTERS = 2**26


class TemplateFailure(Exception):
    """The template is not valid, refuses its input, or oversteps the sandbox."""


class SandboxedTemplate:
    """A template with what transformers offers it, no access to Python, and limited time and size.

    Use it in the main thread, where a timer can interrupt it.
    """

    def __init__(self, source: str) -> None:
        environment = _environment()
        with _guarded():
            self._template = environment.from_string(source)

    def render(self, variables: Mapping[str, Any]) -> str:
        parts, length = [], 0
        with _guarded():
            for part in self._template.generate(variables):
                parts.append(part)
                _check_length(length := length + len(part))
        return "".join(parts)


def _environment() -> Any:
    sandbox, ext = (import_extra(f"jinja2.{name}", "hub") for name in ("sandbox", "ext"))

    class GenerationTag(ext.Extension):  # type: ignore[name-defined,misc]
        """Some templates mark the answers for transformers. The tag adds no text."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.intercepted_binops = frozenset("*")
    environment.binop_table["*"] = _product
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    before = signal.signal(signal.SIGVTALRM, lambda *_: _refuse(f"it ran for over {SECONDS} s"))
    # It repeats, because Jinja swallows errors while it folds constants.
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS, 0.1)
    try:
        yield
    except Exception as error:  # a template's expressions can raise anything
        raise TemplateFailure(reason_of(error).rstrip(".")) from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _refuse(message: str) -> NoReturn:
    raise TemplateFailure(message)


def _check_length(length: int) -> None:
    if length > CHARACTERS:
        _refuse(f"it made more than {CHARACTERS:,} characters")


def _product(left: Any, right: Any) -> Any:
    for repeated, count in ((left, right), (right, left)):
        if isinstance(repeated, (str, list, tuple)) and isinstance(count, int):
            _check_length(len(repeated) * count)
    return left * right


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter is for HTML: it would sort the keys, and escape < and '."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
