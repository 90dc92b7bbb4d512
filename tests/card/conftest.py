import pytest
from simulated_card import state

import polymp


@pytest.fixture(scope="session")
def device():
    return "cuda"


@pytest.fixture(autouse=True)
def on_a_card():
    assert polymp.init(seed=0).device == "cuda:0"
    state.calls.clear()


@pytest.fixture
def old_card(monkeypatch):
    """A T4's compute capability: no bf16, FP8 or flash attention."""
    monkeypatch.setattr(state, "capability", (7, 5))


@pytest.fixture(scope="session")
def forking():
    """The simulation is set up when Python starts, so each process here starts afresh."""
    return lambda python_path=None: {"PYTHONPATH": python_path} if python_path else {}
