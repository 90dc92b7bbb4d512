"""Recording a run, under any layout and in a hand-written loop."""

import numpy as np
import pytest

import polymp
from polymp import nn, ops, tensor
from polymp.comparing.comparison import compare
from polymp.comparing.recording.recorder import Destination
from polymp.comparing.sketch import Sketch
from polymp.comparing.trace import Trace
from polymp.conformance.samples import (
    arrays,
    assert_close,
    assert_equal,
    each_engine,
    each_engine_with_a_slow_graph,
    mlp_batch,
    mse,
    native_layer,
    native_sgd,
    own_share,
)
from polymp.numerics import keyed


def network():
    return nn.Sequential(
        nn.ColumnParallelLinear(5, 8), nn.Tanh(), native_layer("Dropout", 0.5),
        nn.RowParallelLinear(8, 3), nn.Dropout(0.5), nn.LayerNorm(3),
    )  # fmt: skip


def read(path):
    polymp.current_mesh().world_group.barrier()
    return Trace.read(path)


def recorded(path, layout=None, build=network, evaluates=False, **options):
    polymp.init(seed=0, **(layout or {}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("polymp.training.stepping.requested", lambda: path and Destination(path, 2))
        trainer = polymp.Trainer(build(), mse, optimizer=polymp.SGD(0.1), **options)
    for step in range(3):
        trainer.step(own_share(mlp_batch(step)))
    if evaluates:
        trainer.evaluate(own_share(mlp_batch(3)))
        trainer.predict(lambda model, batch: model(batch["x"]), own_share(mlp_batch(4)))
    return read(path) if path else None, arrays(trainer.state_dict())


@each_engine_with_a_slow_graph
@pytest.mark.ranks(2)
def test_recording_agrees_between_layouts(engine, tmp_path):
    plain, _ = recorded(tmp_path / "plain", engine="eager", evaluates=True)
    for number, (layout, options) in enumerate(
        [({}, {"zero": 3}), ({"tp": 2}, {"recompute": "0"}), ({"pp": 2}, {"micro_batch_size": 4})]
    ):
        other, _ = recorded(
            tmp_path / str(number), layout, network, engine == "eager", engine=engine, **options
        )
        result = compare(plain, other)
        assert result.verdict.startswith("No difference"), result.verdict
        assert {check.phase for check in result.checks} >= {"forward", "backward", "optimizer"}
        assert any("evaluations" in each for each in result.omissions) == (engine == "graph")
        assert other.records[1].replayed == (engine == "graph")
    assert [bool(record.items) for record in plain.records] == [True, True, True, False]


@each_engine
def test_recording_changes_no_result(engine, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(5, 4), native_layer("BatchNorm1d", 4), nn.Linear(4, 3))

    options = {"build": build, "engine": engine, "precision": "fp8", "fp8": polymp.FP8(window=1)}
    assert_equal(recorded(tmp_path / "trace", **options)[1], recorded(None, **options)[1])


@pytest.mark.ranks(1, 2)
def test_recording_of_a_hand_written_loop_equals_the_trainers(tmp_path):
    expected, _ = recorded(tmp_path / "trainer", engine="eager")
    polymp.init(seed=0)
    model = network()
    optimizer, buffer = (
        native_sgd(model.parameters(), 0.1),
        polymp.FusedAllReduceBuffer(model.parameters()),
    )
    with polymp.record(model, tmp_path / "loop", steps=2) as recording:
        for step in range(3):
            batch = {key: tensor(rows) for key, rows in own_share(mlp_batch(step)).items()}
            loss = mse(model, batch)
            loss.backward()
            buffer.finish()
            recording.step(loss, batch)
            optimizer.step()
            buffer.zero()
            with polymp.backend().autograd.no_grad():
                model(batch["x"] * 2)
    actual = read(tmp_path / "loop")
    assert compare(expected, actual).verdict.startswith("No difference")
    assert [item.key for item in actual.records[1].items] == [
        item.key for item in expected.records[1].items
    ]
    assert (polymp.to_numpy(model[2](ops.ones([64]))) == 0).any()
    with pytest.raises(polymp.SetupError, match="exists"), polymp.record(model, tmp_path / "loop"):
        pass


def test_recording_turns_dropout_off_or_gives_it_keyed_masks(tmp_path):
    model, x = native_layer("Dropout2d", 0.25), ops.ones([1, 9, 2, 2])
    with polymp.record(model, tmp_path / "off", dropout=False):
        assert_equal(model(x), polymp.to_numpy(x))
    kept = keyed.noise(keyed.key(0, 1, 1, 0) + keyed.key(9, 1), np.arange(9), np.floor) >= 0.25
    with polymp.record(model, tmp_path / "on"):
        assert_close(model(x), polymp.to_numpy(x) * kept[:, None, None] / 0.75)


def test_recording_holds_the_true_outputs_and_gradients(tmp_path):
    model, x = nn.Sequential(native_layer("Linear", 2, 2), nn.Identity()), np.float32([[3, 4]])
    polymp.load_weights(model, {"0.weight": [[1.0, 2.0], [3.0, 4.0]], "0.bias": [0.0, 0.0]})
    with polymp.record(model, tmp_path / "trace") as recording:
        loss = ops.sum(model(tensor(x)) * tensor([1.0, 2.0]))
        loss.backward()
        recording.step(loss, x)
    start, step = read(tmp_path / "trace").records
    found = {item.key: item.sketch for item in step.items}
    assert step.loss == 61
    assert_close(found["output", "0", ""].squares, 11**2 + 25**2)
    assert_close(found["output_grad", "0", ""].squares, 5)
    for key, neutral in ("weight", [[1, 2], [3, 4]]), ("weight_grad", [[3, 4], [6, 8]]):
        assert_equal(found[key, "0", "weight"].sums, Sketch.of(np.array(neutral)).sums)
    assert len(start.items) == 2
