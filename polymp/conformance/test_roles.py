"""The table of a model's layers, as `Trainer.plan` shows it."""

import numpy as np
import pytest

import polymp
from polymp import models, nn, ops
from polymp.conformance.samples import mlp_batch, module, mse, native_layer
from polymp.conformance.test_layouts import CONFIG


def column(trainer, key):
    return {name: row[key] for name, row in trainer.plan()["layers"].items()}


def test_trainer_plan_gives_each_layers_role_precision_and_block():
    class ScaleNorm(nn.Module):
        def forward(self, x):
            return x

    class ConvNorm(type(native_layer("Conv1d", 1, 1, 1))):
        """Its stock ancestor counts, and not its name."""

    def block():
        return nn.Sequential(native_layer("Linear", 5, 5), ScaleNorm(), native_layer("Dropout"))

    layers = {"body": nn.Sequential(block(), block()), "conv": ConvNorm(1, 1, 1)}
    model = module(lambda self, x: self.out(self.body(x)), **layers, out=nn.Linear(5, 3))
    options = {"precision": "fp8", "keep_fp32": "body.1", "recompute": True, "engine": "eager"}
    trainer = polymp.Trainer(model, mse, **options)
    assert not trainer.step(mlp_batch(0)).skipped
    rows = {name: (*row.values(),) for name, row in trainer.plan()["layers"].items()}
    assert rows == {
        "": ("other", "bf16", None, None),
        "body": ("other", "bf16", None, None),
        "body.0": ("block", "bf16", "body.0", None),
        "body.0.0": ("linear", "fp8", "body.0", None),
        "body.0.1": ("norm", "fp32", "body.0", None),
        "body.0.2": ("dropout", "bf16", "body.0", None),
        "body.1": ("block", "fp32", "body.1", None),
        "body.1.0": ("linear", "fp32", "body.1", None),
        "body.1.1": ("norm", "fp32", "body.1", None),
        "body.1.2": ("dropout", "fp32", "body.1", None),
        "conv": ("convolution", "bf16", None, None),
        "out": ("head", "bf16", None, None),
    }
    assert trainer.plan()["recompute"] == ["body.0", "body.1"]


def test_trainer_plan_follows_a_rule_and_a_changed_model():
    class Head(nn.Linear):
        pass

    model = nn.Sequential(Head(2, 2), nn.Linear(2, 2))
    polymp.register_rule(Head, role="head")
    trainer = polymp.Trainer(model, lambda m, x: ops.mean(m(x)), precision="fp8", engine="eager")
    assert column(trainer, "precision") == {"": "bf16", "0": "bf16", "1": "fp8"}
    model.extra = nn.LayerNorm(2)
    trainer.step(np.ones((1, 2)))
    assert column(trainer, "role") == {"": "other", "0": "head", "1": "linear", "extra": "norm"}
    with pytest.raises(polymp.SetupError, match="Did you mean 'norm'"):
        polymp.register_rule(Head, role="nrom")


@pytest.mark.ranks(2)
def test_trainer_plan_gives_the_dimension_along_which_each_weight_is_split():
    polymp.init(tp=2)
    trainer = polymp.Trainer(models.Llama(CONFIG), models.next_token_loss, engine="eager")
    splits = column(trainer, "split")
    assert splits["model.layers.0.mlp.up_proj"] == {"weight": 0, "bias": 0}
    assert splits["model.layers.0.mlp.down_proj"] == {"weight": 1}
    assert splits["model.norm"] is None
