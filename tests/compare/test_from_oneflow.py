"""The manual's way from OneFlow, which has no tracer: the same source on PyTorch."""

import pytest

SOURCE = """
    import importlib, sys

    import numpy as np

    import polymp

    flow = importlib.import_module(polymp.backend().name)
    nn, saved = flow.nn, sys.argv[1]
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 1))
    x = np.random.default_rng(0).standard_normal((4, 2, 5), np.float32)
    if sys.argv[2:] == ["save"]:
        flow.save(model.state_dict(), saved)
        polymp.save_model(model, saved + "-port", (polymp.tensor(x),))
    polymp.load_weights(model, saved)
    options = {"optimizer": polymp.SGD(0.1), "engine": "eager"}
    trainer = polymp.Trainer(model, lambda model, x: model(x).sin().mean(), **options)
    for _ in range(2):
        trainer.step(x)
"""


def test_the_refusal_gives_the_way_and_that_works(run, run_on, script, tmp_path):
    source, saved = script(SOURCE).rename(tmp_path / "net.py"), tmp_path / "saved"
    with pytest.raises(AssertionError, match=r"cannot capture.*load_weights.*polymp compare"):
        run_on("oneflow", source, saved, "save")
    ports = f"oneflow:{source}", f"torch:{source}"
    assert "No difference" in run("-m", "polymp", "compare", "--steps", 2, *ports, saved).stdout
