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
    """The process's backend. The first call binds the one that `POLYMP_BACKEND` names."""
    return _bound or _bind(selected())


def set_backend(name: str) -> Backend:
    """Bind the process to a backend, whatever `POLYMP_BACKEND` says. It cannot change later."""
    spec = find(name)
    if _bound is not None and _bound.spec is not spec:
        raise SetupError(
            f"This process already uses the {_bound.name} backend and cannot change to "
            f"{spec.name}. Choose the backend before the first use of polymp."
        )
    return _bound or _bind(spec)


@functools.cache
def specs() -> dict[str, BackendSpec]:
    """Every registered backend, whether or not its framework is installed."""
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
    """The backend that is or would be bound, found without importing its framework."""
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
    return selected().capabilities(device.partition(":")[0])[feature]


def require(feature: str, device: str) -> Capability:
    """The feature's capability, or an error with the backend's reason for not having it."""
    found = capability(feature, device)
    if found.support == "unsupported":
        raise UnsupportedError(
            f"The {selected().name} backend does not support {feature} ({FEATURES[feature]}) "
            f"on {device}: {found.reason}",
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
    with tempfile.TemporaryFile() as held:
        for descriptor in originals:
            os.dup2(held.fileno(), descriptor)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(originals[2], held.read())
            raise
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
