"""Each of Paddle's operators keeps its meaning in a port, in its saved model, and back again."""

import numpy as np
import paddle
import pytest
from operator_uses import USES

import polymp
from polymp.porting.folder import ModelFolder, write_folder
from polymp.support.tree import tree_leaves
from polymp_paddle.inference.format import InferenceFormat

# These have functions that a saved model cannot hold.
NOT_SAVED = {"scattering": "index_put", "losses": "binary_cross_entropy_with_logits"}


def normal(*shape):
    return paddle.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def assert_close(found, expected):
    for at, (x, y) in enumerate(zip(tree_leaves(found), tree_leaves(expected), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), at
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=1e-4, atol=2e-5, err_msg=str(at))


@pytest.mark.parametrize("name", USES)
def test_a_port_and_its_saved_model_give_paddles_results_at_a_third_size(name, tmp_path):
    """`save_model` itself compares gradients and statistics, in both modes and at two sizes."""
    model, x = USES[name](), normal(5, 4, 9, 11)
    report = polymp.save_model(model, tmp_path / "port", (normal(3, 4, 6, 7),))
    assert report.inputs == ["x: float32 [any, 4, any, any]"]
    model.eval()
    expected = model(x)
    assert_close(polymp.load_model(tmp_path / "port").eval()(x), expected)

    files, port = InferenceFormat(), ModelFolder(tmp_path / "port")
    if name in NOT_SAVED:
        with pytest.raises(polymp.SetupError, match=f"cannot save {NOT_SAVED[name]}"):
            files.write(port, tmp_path / "saved", overwrite=False)
        assert not (tmp_path / "saved").exists()
        return
    files.write(port, tmp_path / "saved", overwrite=False)
    assert_close(paddle.jit.load(str(tmp_path / "saved" / "inference"))(x), expected)
    write_folder(tmp_path / "again", files.read(tmp_path / "saved"), overwrite=False)
    assert_close(polymp.load_model(tmp_path / "again")(x), expected)
