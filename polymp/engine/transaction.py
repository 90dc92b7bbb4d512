"""Making a step all or nothing."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native.saved_buffers import SavedBuffers


class Transaction:
    """Undoes a step that ends before its update, and remembers one that ended inside it.

    Undoing an update would take a copy of all weights and optimizer state. So Ctrl-C waits until
    the update is whole, and any other error in it leaves the trainer `partially_updated`.
    """

    def __init__(self) -> None:
        self.partially_updated = False
        """Whether an update or a load has changed only some of the weights."""
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def step(self, layers: Iterable[Module]) -> Iterator[Callable[[], None]]:
        """Enclose a step. If it is skipped, call the function that this yields."""
        buffers = SavedBuffers(layers)

        def undo() -> None:
            buffers.restore()
            self.partially_updated = False

        with self._cleanup:
            try:
                yield undo
            except BaseException as error:
                # An engine raises SetupError only if no weight has changed.
                if not self.partially_updated or isinstance(error, SetupError):
                    undo()
                raise
            self.partially_updated = False

    def begin_update(self) -> None:
        """Note, inside `step`, that weights and optimizer state are about to change."""
        self._cleanup.enter_context(_deferring_interrupts())
        self.partially_updated = True

    @contextlib.contextmanager
    def load(self) -> Iterator[None]:
        """Enclose the loading of a checkpoint, which replaces all state once it is complete."""
        was_partial, self.partially_updated = self.partially_updated, True
        try:
            yield
        except SetupError:
            self.partially_updated = was_partial
            raise
        self.partially_updated = False


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Raise a first Ctrl-C only when the block ends. A second one is not kept waiting."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    was_pressed = False

    def note(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if was_pressed:
            raise KeyboardInterrupt
