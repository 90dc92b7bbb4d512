"""`compile=True` under each precision and layout, against one eager process."""

import numpy as np
import pytest

import polymp
from polymp import models, registry
from polymp.conformance.samples import arrays, assert_close, has_graph, mlp, mlp_batch, mse
from polymp.conformance.test_layouts import CONFIG, STEPS, Setting, batch, check, on_their_ranks

BLOCKS = ["model.layers.0", "model.layers.1"]
# Where compiling means the graph, the layout tests have all of these.
LAYOUTS = [
    Setting(accumulate=True),
    Setting(zero=3, recompute=True),
    Setting(tensor="sp"),
    Setting("bf16", zero=2),
    Setting("fp16", pp=2, accumulate=True),
][: 1 if has_graph() else None]


def llama_trainer(**options):
    polymp.init(seed=0)
    settings = {"count_fn": models.count_tokens, "optimizer": polymp.AdamW(0.01, eps=1e-3)}
    return polymp.Trainer(models.Llama(CONFIG), models.next_token_loss, **settings | options)


@on_their_ranks(LAYOUTS, is_slow=True)
def test_trainer_compiled_matches_one_process(setting):
    compiled = check(setting, engine=None, compile=True, replay=False).plan()["compiled"]
    own = [BLOCKS[polymp.current_mesh().pp_rank]] if setting.pp > 1 else BLOCKS
    assert compiled == ([""] if has_graph() else own)


@pytest.mark.slow_graph
def test_scaling_of_a_compiled_step_follows_the_eager_one():
    # The history fills after two steps, so both ways of finding a scale run.
    options = {"precision": "fp8", "fp8": polymp.FP8(window=2, layers="up_proj"), "recompute": True}
    trainers = llama_trainer(**options, compile=True), llama_trainer(**options, engine="eager")
    for step in range(STEPS):
        compiled, eager = (each.step(batch(step, 6)) for each in trainers)
        assert abs(compiled.loss - eager.loss) < 5e-2
    compiled, eager = (each.scaling_state.state_dict() for each in trainers)
    for name, values in eager.items():
        # An amax near a power of two may fall on either side of it.
        tolerance = {"count": 0, "history": 0.3}.get(name.rpartition("/")[2], 1)
        np.testing.assert_allclose(compiled[name], values, rtol=tolerance)
        assert (values > 0).all()
    scales = [name for name in eager if name.endswith("/scale")]
    assert np.mean([compiled[name] == eager[name] for name in scales]) >= 0.75


def test_checkpoint_of_a_compiled_trainer_resumes_eagerly_and_back(tmp_path):
    options = {"micro_batch_size": 1}
    unbroken = llama_trainer(**options, engine="eager")
    compiled = llama_trainer(**options, compile=True)
    for step, trainer in enumerate([compiled, llama_trainer(**options, engine="eager"), compiled]):
        if step:
            trainer.load(tmp_path)
        assert_close(trainer.step(batch(step, 6)).loss, unbroken.step(batch(step, 6)).loss, 1e-5)
        trainer.save(tmp_path)
    assert_close(compiled.state_dict(), arrays(unbroken.state_dict()), 1e-5)


def test_trainer_compiles_automatically_only_where_that_pays():
    trainer = polymp.Trainer(mlp(), mse, compile="auto")
    trainer.step(mlp_batch(0))
    pays = registry.capability("compile", polymp.current_mesh().device).support == "native"
    assert bool(trainer.plan()["compiled"]) == (pays or has_graph())
    assert not trainer.plan()["replayed"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp8"])
def test_trainer_replayed_matches_the_eager_one(precision):
    """It needs a card. A short batch comes in between, and the rate changes in every step."""
    schedule = polymp.Schedule(warmup_steps=8)
    options = {"precision": precision, "schedule": schedule, "max_grad_norm": 0.5}
    options |= {"fp8": polymp.FP8(window=2)} if precision == "fp8" else {}
    registry.require("replay", polymp.current_mesh().device)
    trainers = llama_trainer(**options, compile=True), llama_trainer(**options)
    for step in range(6):
        if step == 3:
            with pytest.warns(UserWarning, match="another shape"):
                replayed, eager = (each.step(batch(step, 4)) for each in trainers)
        else:
            replayed, eager = (each.step(batch(step, 6)) for each in trainers)
        assert trainers[0].plan()["replayed"]
        assert replayed.skipped == eager.skipped
        assert (
            abs(replayed.loss - eager.loss) < {"fp32": 1e-4, "fp16": 2e-2, "fp8": 5e-2}[precision]
        )
