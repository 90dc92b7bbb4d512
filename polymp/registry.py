"""Finding the backends, and binding the process to one of them."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
import tempfile
import warnings
from collections.abc import Iterator

from polymp.errors import SetupError, UnsupportedError, check_choice
from polymp.interfaces.backend import Backend, BackendSpec
from polymp.interfaces.capabilities import FEATURES, Capability

_bound: Backend | None = None


def backend() -> Backend:
    """Return the backend of this process, whose `name` and `version` identify the framework.

    The first call imports the framework and binds the process to it. That is the one that
    `POLYMP_BACKEND` names, or else the first that is installed of PyTorch, Paddle and OneFlow.

    Raises:
        SetupError: `POLYMP_BACKEND` names no backend, or the framework is missing or fails to
            import.

    Example:
        >>> polymp.backend().name in ("torch", "paddle", "oneflow")
        True
    """
    return _bound or _bind(selected())


def set_backend(name: str) -> Backend:
    """Bind the process to a backend for good, whatever `POLYMP_BACKEND` says, and return it.

    Call it before anything that needs the framework, such as `polymp.init` or `polymp.nn.Module`.

    Args:
        name: "torch", "paddle", "oneflow" or the name of a plug-in's backend, in any letter case.

    Raises:
        SetupError: The name is unknown, its framework is missing or fails to import, or the process
            already uses another backend.
    """
    spec = find(name)
    if _bound is not None and _bound.spec is not spec:
        raise SetupError(
            f"This process already uses the {_bound.name} backend and cannot change to "
            f"{spec.name}. Choose the backend before the first use of polymp."
        )
    return _bound or _bind(spec)


@functools.cache
def specs() -> dict[str, BackendSpec]:
    """Return every registered backend by name, in order of priority, installed or not."""
    found = []
    for entry in importlib.metadata.entry_points(group="polymp.backends"):
        try:
            found.append(entry.load())
        except Exception as error:  # one broken plug-in must not take the others with it
            warnings.warn(f"The backend {entry.value} failed to load: {error!r}", stacklevel=2)
    if not found:
        raise SetupError("No backend is registered. Install polymp with pip before using it.")
    return {spec.name: spec for spec in sorted(found, key=lambda spec: spec.priority)}


def find(name: str, setting: str = "The backend") -> BackendSpec:
    """Look a backend up by name or alias. `setting` is what an error calls the name."""
    aliases = {alias: spec.name for spec in specs().values() for alias in spec.aliases}
    key = str(name).strip().lower()
    key = aliases.get(key, key)
    check_choice(setting, key, specs())
    return specs()[key]


def is_installed(spec: BackendSpec) -> bool:
    found = importlib.util.find_spec(spec.framework)
    # A mere folder called "torch" in the working directory has a spec, but no origin.
    return found is not None and found.origin is not None


def selected() -> BackendSpec:
    """Return the backend that is or would be bound, without importing its framework."""
    if _bound is not None:
        return _bound.spec
    if name := os.environ.get("POLYMP_BACKEND", "").strip():
        return require_installed(find(name, "POLYMP_BACKEND"))
    for spec in specs().values():
        if is_installed(spec):
            return spec
    hints = "".join(f"\n  {spec.name}: {spec.install_hint}" for spec in specs().values())
    raise SetupError(f"No framework is installed for {sys.executable}.{hints}")


def require_installed(spec: BackendSpec) -> BackendSpec:
    if not is_installed(spec):
        raise SetupError(
            f"The {spec.name} backend needs the package {spec.framework}, which {sys.executable} "
            f"does not have. {spec.install_hint}"
        )
    return spec


def capability(feature: str, device: str) -> Capability:
    """Return how well the selected backend supports a feature on this kind of device."""
    return selected().capabilities(device.partition(":")[0])[feature]


def require(feature: str, device: str) -> Capability:
    """Return the feature's capability, or raise with the backend's reason for not having it."""
    found = capability(feature, device)
    if found.support == "unsupported":
        raise UnsupportedError(
            f"The {selected().name} backend does not support {feature} ({FEATURES[feature]}) "
            f"on {device.partition(':')[0]}: {found.reason}",
            feature,
        )
    return found


def _bind(spec: BackendSpec) -> Backend:
    global _bound
    require_installed(spec)
    try:
        with _quiet():
            implementation = pkgutil.resolve_name(spec.implementation)
    except (ImportError, OSError) as error:
        raise SetupError(
            f"{spec.framework} is installed but fails to import: {error}. {spec.install_hint}"
        ) from error
    bound: Backend = implementation()
    _bound = bound
    return bound


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hold back what native libraries print while they load, unless loading fails."""
    sys.stdout.flush()
    sys.stderr.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as captured:
        for descriptor in originals:
            os.dup2(captured.fileno(), descriptor)
        try:
            yield
        except BaseException:
            captured.seek(0)
            os.write(originals[2], captured.read())
            raise
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
