"""What is particular to the graph engine."""

import numpy as np
import oneflow as flow
import pytest

import polymp
from polymp import nn, ops
from polymp.conformance.samples import assert_close, mlp, mlp_batch, module, mse
from polymp_oneflow import private

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
ONES = np.ones((2, 1), np.float32)


def graphs(trainer):
    return [program.graph for _, program in trainer._engines.current.programs.compiled]


def test_the_graph_uses_oneflows_own_machinery():
    trainer = polymp.Trainer(mlp(), mse, precision="fp16", micro_batch_size=4)
    trainer.step(mlp_batch(0))
    job = private.compiled_job(*graphs(trainer))
    config, kinds = job.job_conf, {op.user_conf.op_type_name for op in job.net.op}
    assert config.enable_fuse_add_to_output
    assert config.enable_fuse_model_update_ops
    assert config.enable_fuse_cast_scale
    assert not config.enable_auto_mixed_precision
    assert config.num_gradient_accumulation_steps == 3
    assert sum(op.user_conf.op_type_name == private.PROBE for op in job.net.op) <= 1
    assert kinds >= {"dynamic_loss_scale_schedule", "acc", "adam_update", "cast"}


def test_recompute_reaches_the_graph():
    def recomputed(**options):
        trainer = polymp.Trainer(nn.Sequential(mlp(), nn.Linear(3, 3)), mse, **options)
        trainer.step(mlp_batch(0))
        operators = private.compiled_job(*graphs(trainer)).net.op
        return {op.user_conf.op_type_name for op in operators if "Checkpointing" in op.name}

    assert recomputed(recompute="0") >= {"matmul", "tanh"}
    assert not recomputed()


def test_auto_parallel_settings_reach_the_graph(run, script):
    source = """
        import polymp, pytest
        from polymp.conformance.samples import mlp, mlp_batch, mse
        from polymp_oneflow import private

        def squared(model, batch):
            y = model(batch["x"])
            return polymp.ops.mean(y * y)

        both = polymp.AutoParallel(sbp_collector=True)
        assert not polymp.Trainer(mlp(), mse, auto_parallel=both).step(mlp_batch(0)).skipped
        with pytest.raises(polymp.SetupError, match="one tensor twice"):
            polymp.Trainer(mlp(), squared, auto_parallel=both).step(mlp_batch(0))

        settings = polymp.AutoParallel(trunk_algorithm=False, sbp_collector=True, wait_time=7.0)
        trainer = polymp.Trainer(mlp(), mse, auto_parallel=settings)
        trainer.step(mlp_batch(0))
        ((_, program),) = trainer._engines.current.programs.compiled
        config = private.compiled_job(program.graph).job_conf
        assert config.enable_auto_parallel and config.enable_auto_parallel_sbp_collector
        assert not config.enable_auto_parallel_trunk_algo
        assert not config.enable_auto_parallel_ignore_user_sbp_config
        assert config.auto_parallel_computation_cost_ratio == pytest.approx(0.05)
        assert config.auto_parallel_wait_time == 7
    """
    run("-m", "polymp", "launch", "--nproc", 2, script(source))


def test_graphs_for_two_shapes_share_one_loss_scale():
    model = module(lambda self, x: ops.mean(x * self.weight), weight=[1.0])
    trainer = polymp.Trainer(model, lambda m, x: m(x), precision="fp16")
    for rows in (1, 2, 1, 2):
        result = trainer.step(np.full(rows, np.nan))
    (scale,) = (
        v
        for name, v in trainer._engines.current.state.tensors.items()
        if name.endswith("-LossScale")
    )
    assert scale.item() == result.loss_scale == 4096
    assert len(graphs(trainer)) == 2


def test_an_unused_output_does_not_abort_the_fusion_pass():
    model = module(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(1, 1), b=nn.Linear(1, 1))
    trainer = polymp.Trainer(model, lambda m, x: ops.mean(m(x)[0]), precision="bf16")
    assert trainer.step(ONES).grad_norm == pytest.approx(2**0.5)


def test_a_changed_setting_or_weight_reaches_the_graph():
    model = module(lambda self, x: ops.mean(x * self.weight) * self.factor, weight=[1.0])
    model.factor = 2.0
    trainer = polymp.Trainer(model, lambda m, x: m(x), optimizer=polymp.SGD(0.0))
    assert trainer.step(ONES).loss == 2
    model.factor = 3.0
    assert trainer.step(ONES).loss == 3
    model.load_state_dict({"weight": flow.tensor([5.0])})
    assert trainer.step(ONES).loss == 15


def reads_a_value(self, x):
    return x * (2 if x.sum().item() > 0 else 1)


def adds_to_a_buffer(self, x):
    self.seen.add_(1)
    return x * 2


def copies_to_a_buffer(self, x):
    self.seen.copy_(self.seen + 1)
    return x * 2


def replaces_a_buffer(self, x):
    self.seen = self.seen + 1
    return x * 2


def drops_functionally(self, x):
    return flow.nn.functional.dropout(x, 1e-9) * 2


@pytest.mark.parametrize(
    "body",
    [reads_a_value, adds_to_a_buffer, copies_to_a_buffer, replaces_a_buffer, drops_functionally],
)
def test_a_model_that_a_graph_would_get_wrong_runs_eagerly(body):
    def trainer(**options):
        model = module(lambda self, x: ops.mean(body(self, x) * self.weight), weight=[1.0])
        model.register_buffer("seen", flow.zeros(1))
        return polymp.Trainer(model, lambda m, x: m(x), micro_batch_size=1, **options)

    with pytest.raises(polymp.SetupError, match='engine="eager"'):
        trainer(engine="graph").step(ONES)
    automatic = trainer()
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert_close(automatic.step(ONES).grad_norm, 2)
    assert automatic.plan()["engine"] == "eager"
    assert automatic.model.seen.item() == (2 if "buffer" in body.__name__ else 0)


def test_compile_means_the_graph_and_names_the_layer_that_fails():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.numpy().sum() > 0 else -x

    def trainer(**options):
        model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(Branching()))
        return polymp.Trainer(model, lambda model, x: ops.mean(model(x)), **options)

    with pytest.raises(polymp.SetupError, match=r"cannot compile this model \(1\.0: "):
        trainer(compile=True).step(np.ones((2, 2)))
    with pytest.raises(polymp.SetupError, match="With compile, engine"):
        trainer(compile=True, engine="eager")
    assert trainer(compile=False).plan()["engine"] == "graph"
