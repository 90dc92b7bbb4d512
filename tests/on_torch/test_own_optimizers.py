"""PyTorch's own optimizers and schedulers in a trainer, against a plain loop."""

import collections
import copy
import warnings

import pytest
import torch
import transformers
from torch import nn, optim

import polymp
from polymp.conformance.samples import mlp_batch, own_share

STEPS = 6


def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=24, max_position_embeddings=12, num_labels=3, initializer_range=0.2,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
    )  # fmt: skip
    model = transformers.BertForSequenceClassification(config)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0, "lr": 5e-3},
    ]
    optimizer = optim.AdamW(groups, lr=2e-3, eps=1e-6)
    return model, optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 3, 8)


def sentences(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (8, 1), generator=generator)
    return {
        "input_ids": torch.randint(0, 50, (8, 8), generator=generator),
        "attention_mask": (torch.arange(8) < lengths).long(),
        "labels": torch.randint(0, 3, (8,), generator=generator),
    }


def check_fine_tuning(zero):
    mesh = polymp.init()
    (plain, reference, its_scheduler), (model, optimizer, scheduler) = bert(), bert()
    untrained = copy.deepcopy(plain.state_dict())

    def share(batch):
        return {key: rows.chunk(mesh.dp_size)[mesh.dp_rank] for key, rows in batch.items()}

    trainer = polymp.Trainer(
        model, lambda m, batch: m(**batch).loss, optimizer=optimizer, max_grad_norm=1.0, zero=zero
    )
    for seed in range(STEPS):
        (loss := plain(**sentences(seed)).loss).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        expected = loss.item(), norm.item(), its_scheduler.get_last_lr()[0]
        reference.step()
        its_scheduler.step()
        reference.zero_grad()
        result = trainer.step(share(sentences(seed)))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
        assert (result.loss, result.grad_norm, result.lr) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-4)
    assert (plain.classifier.weight - untrained["classifier.weight"]).abs().max() > 1e-3
    held_out = share(sentences(STEPS))
    predicted = trainer.predict(lambda m, batch: m(**batch).logits, held_out)
    torch.testing.assert_close(predicted, plain.eval()(**held_out).logits, rtol=0, atol=1e-4)
    whole = 8 * sum(each.numel() for each in plain.parameters())
    assert trainer.plan()["optimizer_bytes"] == pytest.approx(whole / (2 if zero else 1), rel=0.01)


@pytest.mark.parametrize("zero", range(4))
def test_a_transformers_model_follows_its_plain_loop_and_predicts_alike(on_two_ranks, zero):
    on_two_ranks("test_own_optimizers", "check_fine_tuning", zero=zero)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))


def mse(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


def plain_step(model, optimizer, seed):
    optimizer.zero_grad()
    mse(model, {key: torch.tensor(rows) for key, rows in mlp_batch(seed).items()}).backward()
    optimizer.step()


def with_hook(model):
    def halve(*_):
        for parameter in model.parameters():
            parameter.data.mul_(0.5)

    optimizer = optim.AdamW(model.parameters(), 0.01)
    optimizer.register_step_post_hook(halve)
    return optimizer


class Lookback(optim.SGD):
    """Keeps a count in its groups, as Prodigy and the schedule-free optimizers do."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"]:
                parameter.grad /= group["count"]
        super().step()


SHARDED = {
    "AdamW": lambda m: optim.AdamW(m.parameters(), 0.01),
    "fused, with a tensor as rate": lambda m: optim.AdamW(
        m.parameters(), torch.tensor(0.01), fused=True
    ),
    "decoupled Adam": lambda m: optim.Adam(
        m.parameters(), weight_decay=1, decoupled_weight_decay=True
    ),
    "momentum": lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.9),
}
AS_THEY_ARE = {
    "amsgrad=True": lambda m: optim.AdamW(m.parameters(), betas=(0.9, 0.5), amsgrad=True),
    "maximize=True": lambda m: optim.AdamW(m.parameters(), maximize=True),
    "dampening=0.5": lambda m: optim.SGD(m.parameters(), momentum=0.9, dampening=0.5),
    "has hooks": with_hook,
    "Lookback": lambda m: Lookback(m.parameters(), momentum=0.9),
    "Adafactor": lambda m: optim.Adafactor(m.parameters()),
    "Adagrad": lambda m: optim.Adagrad(m.parameters()),
}


def check_one_cycle(name, folder, zero=0, **layout):
    """The scheduler also cycles beta1 or the momentum. The run is resumed half way."""
    polymp.init(**layout)

    def make(seed):
        optimizer = (SHARDED | AS_THEY_ARE)[name](model := mlp(seed))
        cycles = name not in ("Adafactor", "Adagrad")
        return (
            model,
            optimizer,
            optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 8, cycle_momentum=cycles),
        )

    plain, reference, its_scheduler = make(0)
    model, optimizer, scheduler = make(0)
    trainer = polymp.Trainer(model, mse, optimizer=optimizer, zero=zero)
    for seed in range(STEPS):
        if seed == 3:
            state, (model, optimizer, scheduler) = scheduler.state_dict(), make(seed)
            trainer = polymp.Trainer(model, mse, optimizer=optimizer, zero=zero)
            trainer.load(folder)
            scheduler.load_state_dict(state)
        trainer.step(own_share(mlp_batch(seed)))
        scheduler.step()
        trainer.save(folder)
        plain_step(plain, reference, seed)
        its_scheduler.step()
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", SHARDED | AS_THEY_ARE)
def test_an_optimizer_follows_its_scheduler_and_resumes(name, tmp_path):
    check_one_cycle(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, {"zero": 2}) for name in SHARDED), ("Lookback", {}), ("Adafactor", {"pp": 2})],
    ids=str,
)
def test_it_does_so_on_two_ranks(on_two_ranks, name, layout, tmp_path):
    on_two_ranks("test_own_optimizers", "check_one_cycle", name=name, folder=tmp_path, **layout)


def check_refusals():
    polymp.init()
    for reason, make in AS_THEY_ARE.items():
        with pytest.raises(polymp.SetupError, match=f"{reason}.*zero=0"):
            polymp.Trainer(model := mlp(), mse, optimizer=make(model), zero=1)
    optimizer = optim.AdamW((model := mlp()).parameters())
    trainer = polymp.Trainer(model, mse, optimizer=optimizer, zero=1)
    trainer.step(mlp_batch(0))
    with (
        optimizer.register_step_pre_hook(lambda *_: None),
        pytest.raises(polymp.SetupError, match="hooks"),
    ):
        trainer.step(mlp_batch(0))
    assert trainer.steps == 1
    assert not trainer.step(mlp_batch(0)).skipped


def check_noise_is_noticed():
    class Noisy(optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data += torch.randn_like(parameter)

    model = mlp()
    polymp.init()
    trainer = polymp.Trainer(model, mse, optimizer=Noisy(model.parameters()))
    with pytest.raises(polymp.PolympError, match="Noisy gave the data ranks different weights"):
        trainer.step(mlp_batch(0))


def check_state_from_a_file():
    polymp.init()
    plain, model = mlp(), mlp()
    reference, optimizer = (optim.AdamW(each.parameters(), 0.01) for each in (plain, model))
    for seed in range(3):
        plain_step(plain, reference, seed)
    model.load_state_dict(plain.state_dict())
    trainer = polymp.Trainer(model, mse, optimizer=optimizer, zero=3)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    trainer.step(own_share(mlp_batch(3)))
    plain_step(plain, reference, 3)
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("check", [check_refusals, check_noise_is_noticed, check_state_from_a_file])
def test_on_two_ranks(on_two_ranks, check):
    on_two_ranks("test_own_optimizers", check.__name__)


def test_optimizers_that_a_trainer_cannot_serve_are_refused(tmp_path):
    polymp.init()
    model = mlp()
    for optimizer, message in [
        (optim.LBFGS(model.parameters()), "such as a closure"),
        (optim.SparseAdam(model.parameters()), "rows of a sparse gradient"),
        (optim.AdamW, "optimizer is a type"),
    ]:
        with pytest.raises(polymp.SetupError, match=message):
            polymp.Trainer(model, mse, optimizer=optimizer)
    optimizer = optim.RMSprop(model.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(polymp.SetupError, match="step the scheduler after"):
        polymp.Trainer(model, mse, optimizer=optimizer, schedule=scheduler)
    trainer = polymp.Trainer(model, mse, optimizer=optimizer)
    trainer.step(mlp_batch(0))
    optimizer.state[model[0].bias]["history"] = collections.deque()
    with pytest.raises(polymp.SetupError, match="state of RMSprop, since it holds a deque"):
        trainer.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_state_that_was_made_for_half_weights_becomes_float32():
    polymp.init()
    model, plain = mlp().bfloat16(), mlp().bfloat16().float()
    optimizer, reference = (optim.Adagrad(each.parameters()) for each in (model, plain))
    trainer = polymp.Trainer(model, mse, optimizer=optimizer)
    for seed in range(2):
        trainer.step(mlp_batch(seed))
        plain_step(plain, reference, seed)
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_a_checkpoint_does_not_depend_on_torch_compile(tmp_path, precision):
    def trainer_of(wrapped, seed):
        polymp.init()
        model = mlp(seed)
        if wrapped == "a layer":
            model[0] = torch.compile(model[0], backend="eager")
        model = torch.compile(model, backend="eager") if wrapped == "the model" else model
        optimizer = polymp.AdamW(0.01, groups=[polymp.ParameterGroup("0.weight", lr=0.1)])
        return polymp.Trainer(model, mse, optimizer=optimizer, precision=precision)

    unbroken = trainer_of(None, seed=0)
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for seed, wrapped in enumerate(["the model", None, "a layer", "the model"]):
            trainer = trainer_of(wrapped, seed)
            if seed:
                trainer.load(tmp_path)
            assert trainer.step(mlp_batch(seed)) == unbroken.step(mlp_batch(seed))
            trainer.save(tmp_path)


def test_a_scheduled_rate_is_not_lost_in_an_optimizer_of_other_groups(tmp_path):
    def trainer_with(groups):
        model = nn.Linear(5, 3)
        parts = [[*model.parameters()]] if groups == 1 else [[model.weight], [model.bias]]
        optimizer = optim.AdamW([{"params": each} for each in parts], 0.1)
        return polymp.Trainer(model, lambda m, b: m(b["x"]).mean(), optimizer=optimizer), optimizer

    trainer, optimizer = trainer_with(1)
    trainer.step(mlp_batch(0))
    optimizer.param_groups[0]["lr"] = 0.01
    trainer.save(tmp_path)
    with pytest.raises(polymp.SetupError, match="scheduled rates for 1 parameter groups, not 2"):
        trainer_with(2)[0].load(tmp_path)
