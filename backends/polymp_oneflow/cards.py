"""Which cards OneFlow has kernels for."""

from __future__ import annotations


def missing_kernels(version: str, cuda_version: int, capability: tuple[int, int]) -> str | None:
    """Return why a build of OneFlow cannot compute on a card, or None if it can.

    OneFlow 0.9 holds machine code and no PTX. That code also runs on later cards of the same major
    version, so 8.6's serves 8.9. `cuda_version` is the build's, as in 11070 for CUDA 11.7.
    """
    newest = 9 if cuda_version >= 11080 else 8
    if not version.startswith("0.9.0") or 6 <= capability[0] <= newest:
        return None
    return (
        f"OneFlow {version} has kernels for compute capabilities 6.0 to {newest}.x, and this card "
        f"has {capability[0]}.{capability[1]}."
    )
