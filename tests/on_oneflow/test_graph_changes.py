"""The graph follows what changes between steps, or hands over to the eager engine."""

import signal
from pathlib import Path

import graph_cases
import numpy as np
import oneflow as flow
import pytest

import polymp
from polymp import ops
from polymp.conformance.samples import assert_close, module
from polymp_oneflow.graph import engine

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
ONES = np.ones((2, 1), np.float32)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("follows_groups_and_a_schedule", {"micro_batch_size": 2}),
        ("follows_oneflows_optimizer", {"kind": "SGD"}),
        ("follows_oneflows_optimizer", {"kind": "Adam"}),
        ("follows_freezing", {}),
        ("follows_a_new_head", {}),
        ("hands_over_its_state", {}),
        ("skips_a_step_without_a_trace", {}),
        ("levels_off", {"engine": None}),
        pytest.param("levels_off", {"engine": "graph"}, marks=pytest.mark.slow),
    ],
)
def test_one_rank(case, options):
    getattr(graph_cases, case)(**options)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("follows_groups_and_a_schedule", {"zero": 2}),
        ("follows_freezing", {"zero": 3}),
        pytest.param("follows_freezing", {"pp": 2}, marks=pytest.mark.slow),
        pytest.param("follows_a_new_head", {"zero": 3}, marks=pytest.mark.slow),
        ("hands_over_its_state", {"zero": 3}),
        ("hands_over_its_state", {"pp": 2}),
        ("predicts", {"zero": 3}),
        ("predicts", {"pp": 2}),
        ("skips_a_step_without_a_trace", {"zero": 3}),
        ("evaluates_without_rows_on_one_rank", {}),
        ("survives_one_rank_dropping_a_graph_early", {}),
    ],
)
def test_two_ranks(on_two_ranks, case, options):
    on_two_ranks("graph_cases", case, **options)


@pytest.mark.parametrize("case", ["follows_writes", "trains_beside_half_and_empty_weights"])
def test_one_rank_with_files(case, tmp_path):
    getattr(graph_cases, case)(tmp_path, zero=0)


@pytest.mark.parametrize(
    ("case", "zero"),
    [("follows_writes", 1), ("follows_writes", 3), ("trains_beside_half_and_empty_weights", 3)],
)
def test_two_ranks_with_files(on_two_ranks, case, zero, tmp_path):
    on_two_ranks("graph_cases", case, folder=tmp_path, zero=zero)


def test_ranks_exit_although_each_has_dropped_another_graph(run, script):
    program = script(f"""
        import atexit, gc, sys
        sys.path.append({str(Path(__file__).parent)!r})
        import graph_cases, polymp
        rank = polymp.init().rank
        atexit.register(lambda: print("steps", kept.step() or kept.trainer.steps))
        kept, *dropped = (graph_cases.Twins() for _ in range(3))
        for twins in *dropped, kept:
            twins.step()
        del dropped[rank]
        gc.collect()
    """)
    assert run("-m", "polymp", "launch", "--nproc", 2, program).stdout.count("steps 2") == 2


def test_an_interrupt_waits_for_the_end_of_the_update(monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    twins, run = graph_cases.Twins(), engine.run_with_ranks
    monkeypatch.setattr(engine, "run_with_ranks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        twins.step()
    monkeypatch.undo()
    twins.step()
    assert twins.trainer.steps == 2
    twins.check()


def test_a_weight_that_only_some_steps_use_has_its_own_count():
    def losses(engine):
        def loss_fn(model, batch):
            total = ops.sum(model.always**2 * batch["x"])
            return total + ops.sum(model.sometimes**2) if batch["both"] else total

        model = module(print, always=[1.0], sometimes=[1.0])
        trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.AdamW(0.1), engine=engine)
        steps = (True, False, False, True, False, True, True)
        return np.array([trainer.step({"x": np.ones(1), "both": both}).loss for both in steps])

    assert_close(losses("graph"), losses("eager"))


def test_freezing_in_every_step_ends_in_the_eager_engine(monkeypatch):
    monkeypatch.setattr("polymp.training.engines.MOST_COMPILES", 1)
    twins = graph_cases.Twins()
    twins.step()
    twins.change(lambda model: model[0].requires_grad_(False))
    twins.step()
    twins.change(lambda model: model[0].requires_grad_(True))
    with pytest.warns(UserWarning, match="changed 2 times.*runs eagerly"):
        twins.step()
    twins.check("eager")


WRITES = {
    "in_place": lambda self: self.teacher.mul_(0.5),
    "through_data": lambda self: self.teacher.data.mul_(0.25).add_(self.teacher.data),
    "through_a_view": lambda self: self.teacher.view(-1).mul_(0.5),
    "to_data": lambda self: setattr(self.teacher, "data", self.teacher * 0.5),
    "by_index": lambda self: self.teacher.data.__setitem__(0, 0.5),
    "trainable": lambda self: self.student.data.clamp_(max=0.5),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_weight_in_forward_runs_eagerly(write):
    def forward(self, x):
        with flow.no_grad():
            write(self)
        return ops.mean(x * self.student * self.teacher)

    model, plain = (module(forward, student=[1.0], teacher=[1.0]) for _ in range(2))
    model.teacher.requires_grad = False
    trainer = polymp.Trainer(model, lambda model, x: model(x), optimizer=polymp.SGD(0.0))
    with pytest.warns(UserWarning, match="lose the model.s change to.*runs eagerly"):
        losses = [trainer.step(ONES).loss for _ in range(2)]
    assert losses == [plain(flow.tensor(ONES)).item() for _ in range(2)]


def test_an_ignored_output_is_not_taken_for_a_write():
    model = module(lambda self, x: (x * self.weight, self.weight * 3), weight=[1.0])
    trainer = polymp.Trainer(model, lambda m, x: ops.mean(m(x)[0]), engine="graph")
    assert trainer.step(ONES).loss == 1


def test_state_in_a_plain_attribute_runs_eagerly():
    def forward(self, x):
        self.memory = self.memory + x.mean()
        return (self.memory * self.weight).sum()

    model = module(forward, weight=[1.0])
    model.memory = flow.zeros(1)
    trainer = polymp.Trainer(model, lambda model, x: model(x), optimizer=polymp.SGD(0.0))
    with pytest.warns(UserWarning, match="change to model.memory.*runs eagerly"):
        assert [trainer.step(ONES).loss for _ in range(3)] == [1, 2, 3]


def test_a_tensor_that_forward_sets_aside_does_not_outlive_its_graph():
    def forward(self, x):
        self.penalty = self.weight.sum()
        return (x * self.weight).mean() * 3

    model = module(forward, weight=[1.0])
    model.penalty = flow.zeros(1)
    trainer = polymp.Trainer(model, lambda m, x: m(x) + m.penalty, optimizer=polymp.SGD(0.0))
    assert [trainer.step(np.ones((rows, 1))).loss for rows in (1, 2)] == [4, 4]
    assert model(flow.ones(1)).item() == 3


def test_oneflows_own_optimizer_is_handed_over():
    def optimizer(model):
        return flow.optim.AdamW(model.parameters(), 0.05)

    graph_cases.hands_over_its_state(plain_optimizers=lambda m: [optimizer(m)], optimizer=optimizer)


def test_an_embedding_with_a_largest_norm_runs_eagerly():
    model = flow.nn.Embedding(1, 2, max_norm=1.0, _weight=flow.tensor([[3.0, 4.0]]))
    options = {"optimizer": polymp.SGD(0.1), "precision": "bf16"}
    trainer = polymp.Trainer(model, lambda model, ids: model(ids).sum(), **options)
    with pytest.warns(UserWarning, match="change to weight.*runs eagerly"):
        trainer.step(np.zeros(1, np.int64))
    assert_close(model.weight, [[0.5, 0.7]])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_mask_of_the_lowest_float_stays_finite(precision):
    def loss_fn(model, batch):
        shares = model(batch["x"], batch["mask"])
        return {"loss": shares[0, 0], "other": shares[0, 1]}

    model = module(lambda self, x, mask: flow.softmax(self.scores(x) + mask, -1))
    model.scores = flow.nn.Linear(1, 2)
    trainer = polymp.Trainer(model, loss_fn, precision=precision, loss_scale=False, engine="graph")
    result = trainer.step({"x": ONES, "mask": np.full((2, 2), np.finfo(np.float32).min)})
    assert (result.loss, result.metrics["other"], result.skipped) == (0.5, 0.5, False)


def test_each_random_operator_draws_its_own_numbers_and_recomputes_them():
    def loss_fn(model, x):
        first, second = model[0](x).mean(), model[1](x).mean()
        return {"loss": first, "second": second}

    def noisy(self, x):
        return (x * self.weight * flow.rand(2, 1)).square()

    model = flow.nn.Sequential(*(module(noisy, weight=[1.0]) for _ in range(2)))
    trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(0.0), recompute="0")
    results = [trainer.step(ONES) for _ in range(2)]
    assert len({each for r in results for each in (r.loss, r.metrics["second"])}) == 4
    assert_close(np.array([r.grad_norm for r in results]), [2 * r.loss for r in results])


@pytest.mark.parametrize("engine", ["graph", "eager"])
def test_channel_dropout_drops_whole_channels(engine):
    def loss_fn(model, x):
        kept = model(x).mean(dim=(2, 3))
        return {"loss": kept.mean(), "partly": (kept * (2 - kept)).abs().sum()}

    model = flow.nn.Sequential(module(lambda self, x: x * self.w, w=[1.0]), flow.nn.Dropout2d(0.5))
    result = polymp.Trainer(model, loss_fn, engine=engine).step(np.ones((16, 16, 2, 2)))
    assert 0.7 < result.loss < 1.3
    assert result.loss != 1
    assert result.metrics["partly"] == 0
