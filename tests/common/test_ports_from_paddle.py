"""Ports of a Paddle model on each backend. tests/porting/varied_paddle_model.py is the original.

`expected.npz` has what Paddle's own loop gave: five losses, and then evaluation's outputs.
"""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_model_folders import mutate, places

import polymp
from polymp import ops
from polymp.porting.folder import write_folder
from polymp_paddle.inference.format import InferenceFormat

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED, EXPECTED = (
    FIXTURES / "paddle-inference",
    dict(np.load(FIXTURES / "paddle-inference/expected.npz")),
)
TRAINING = """
    import sys

    import numpy as np

    import polymp
    from polymp import ops

    model, expected = polymp.load_model(sys.argv[1], check=True), np.load(sys.argv[2])
    trainer = polymp.Trainer(
        model,
        lambda model, image: ops.mean(ops.square(model(image))),
        optimizer=polymp.SGD(0.1, momentum=0.9, weight_decay=0.05),
        max_grad_norm=0.5,
    )
    losses = [trainer.step(expected["image"]).loss for _ in range(5)]
    np.testing.assert_allclose(losses, expected["losses"], rtol=2e-5)

    print(polymp.save_model(trainer.whole_model(), sys.argv[3]))
    again = polymp.load_model(sys.argv[3], check=True).eval()
    found = polymp.to_numpy(again(polymp.tensor(expected["image"])))
    np.testing.assert_allclose(found, expected["trained"], atol=2e-5)
    assert again.head.weight is again.mix.weight
    assert not polymp.backend().autograd.requires_grad(again.mix.bias)
"""


def outputs_of(model):
    return polymp.to_numpy(model(polymp.tensor(EXPECTED["image"])))


def test_format_2_trains_as_paddle_did_and_is_saved_again(run, script, tmp_path):
    """It takes each parameter's own rate, regularizer and clipping, and the biased variance."""
    run(script(TRAINING), FIXTURES / "model-2", SAVED / "expected.npz", tmp_path / "again")


def test_a_call_that_takes_another_branch_inside_the_original_is_refused():
    with pytest.raises(polymp.SetupError, match=r"only where .*20.* in a Stem"):
        polymp.load_model(FIXTURES / "model-2")(ops.ones([2, 3, 6, 50]))


def test_a_changed_port_is_not_saved_as_the_old_one(tmp_path):
    model = polymp.add_lora(polymp.load_model(FIXTURES / "model-2"), 2, layers="linear1")
    with pytest.raises(polymp.SetupError, match=r"other layers.*merge_lora"):
        polymp.save_model(model, tmp_path / "out")
    polymp.merge_lora(model).stem.act.forward = ops.tanh
    with pytest.raises(polymp.PolympError, match="outputs differ"):
        polymp.save_model(model, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_saved_model_ports_and_every_weight_trains(run, tmp_path):
    run("-m", "polymp", "port", SAVED / "inference.json", tmp_path / "port")
    model = polymp.load_model(tmp_path / "port", check=True)
    np.testing.assert_allclose(outputs_of(model), EXPECTED["trained"], atol=2e-5)
    ops.sum(ops.sin(model.train()(ops.ones([3, 3, 5, 13])))).backward()
    gradients = [each.grad for each in model.parameters()]
    assert len(gradients) == 28
    assert all(each is not None for each in gradients)


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copytree(SAVED, tmp_path / "saved"))


def refusal(folder):
    """Return the message, or None if the files make a port that loads."""
    try:
        write_folder(folder / "port", InferenceFormat().read(folder), overwrite=True)
    except polymp.SetupError as error:
        return str(error)
    polymp.load_model(folder / "port")
    return None


@pytest.mark.once
def test_any_change_of_the_graph_gives_a_port_or_a_refusal(saved):
    text, refused = (saved / "inference.json").read_text(), 0
    for seed in range(80):
        content, chance = json.loads(text), random.Random(seed)
        operators = content["program"]["regions"][0]["blocks"][0]["ops"]
        change = mutate(chance.choice(operators) if seed % 8 else content, chance, [None])
        (saved / "inference.json").write_text(json.dumps(content))
        try:
            refused += refusal(saved) is not None
        except Exception as error:
            raise AssertionError(f"Seed {seed}, {change}") from error
    assert 30 < refused < 80


@pytest.mark.once
@pytest.mark.parametrize("name", ["inference.json", "inference.pdiparams"])
def test_a_file_that_is_cut_short_too_long_or_missing_is_named(saved, name):
    data = (saved / name).read_bytes()
    for length in 0, 7, len(data) - 1, *random.Random(0).sample(range(len(data)), 8):
        (saved / name).write_bytes(data[:length])
        assert name in refusal(saved)
    (saved / name).write_bytes(data + data)
    assert name in refusal(saved)
    (saved / name).unlink()
    assert name in refusal(saved)


@pytest.mark.once
def test_what_is_oversized_or_of_paddle_2_is_refused(saved):
    content = json.loads((saved / "inference.json").read_text())
    holder, key = next((h, k) for h, k in places(content) if h[k] == [4, 4])
    for shape, message in ([2**40, 4], "a tensor has the shape"), ([2**20, 4], "it has no float32"):
        holder[key] = shape
        (saved / "inference.json").write_text(json.dumps(content))
        assert message in refusal(saved)
    with (saved / "inference.json").open("wb") as file:
        file.truncate(2**40)  # a sparse file, which takes no room
    assert "larger than the limit" in refusal(saved)
    (saved / "inference.json").rename(saved / "inference.pdmodel")
    assert "format of Paddle 2" in refusal(saved)
