"""Ports that are cut, named or wrong in many ways. Both sides are PyTorch, for speed."""

import contextlib
import gc
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional

import polymp
from polymp.comparing import reports
from polymp.comparing.comparison import compare
from polymp.comparing.pairing.hints import Hints
from polymp.comparing.trace import Trace


class Model(nn.Module):
    """Its parts are given by name, and `run(self, x)` is its forward pass."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def values(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape, "float32") / 3)


def linear(*seeds, width=6, bias=True):
    """Several seeds give the layers of those seeds, packed into one."""
    layer = nn.Linear(6, width * len(seeds), bias)
    layer.weight.data = torch.cat([values(seed, width, 6) for seed in seeds])
    if bias:
        layer.bias.data = torch.cat([values(100 + seed, width) for seed in seeds])
    return layer


def raw(seed, width=6, transposed=True):
    """`linear` by hand, with the weight kept [in, out]."""
    weight = values(seed, width, 6)
    kernel = nn.Parameter(weight.T.clone() if transposed else weight)
    shift = nn.Parameter(values(100 + seed, width))
    return Model(lambda m, x: x @ m.kernel + m.shift, kernel=kernel, shift=shift)


def chain(**layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def attend(query, key, value):
    return functional.scaled_dot_product_attention(query, key, value)


@pytest.fixture(scope="module", autouse=True)
def few_live_objects():
    """Each recording looks for its optimizer among all of them."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def trace(tmp_path):
    numbers = itertools.count()

    def trace(
        model, name, dropout=True, batch=lambda x: x, steps=3, shape=(4, 5, 6), before=None,
        optimizer_of=torch.optim.Adam, after=None, around=contextlib.nullcontext,
    ):  # fmt: skip
        path, optimizer = tmp_path / str(next(numbers)), optimizer_of(model.parameters())
        with polymp.record(model, path, dropout=dropout) as recording:
            for step in range(steps):
                x = values(1000 + step, *shape) * 3
                with around():
                    loss = (model(x).float() - 0.5).square().mean()
                loss.backward()
                if before:
                    before(model)
                recording.step(loss, batch(x))
                optimizer.step()
                optimizer.zero_grad()
                if after:
                    after(step + 1, model, optimizer)
        return Trace.read(path, name)

    return trace


@pytest.fixture
def check(trace):
    """Compare two models, and make sure that the other order of the two gives the same answer."""

    def check(original, port, rename=(), ignore=(), **options):
        traces = trace(original, "a", **options), trace(port, "b", **options)
        hints = Hints.parse(rename, ignore)
        hints.check(traces)
        result, mirrored = compare(*traces, hints=hints), compare(*traces[::-1], hints=hints)
        assert bool(result.first_difference) == bool(mirrored.first_difference), mirrored.verdict
        return result

    return check


def mlp():
    return chain(fc1=linear(1), act=nn.GELU(), fc2=linear(2), norm=nn.LayerNorm(6), fc3=linear(3))


def gated():
    return Model(
        lambda m, x: m.down(m.n1(m.gate(x)).tanh() * m.n2(m.up(x))),
        gate=linear(1), up=linear(2), n1=nn.LayerNorm(6), n2=nn.LayerNorm(6), down=linear(3),
    )  # fmt: skip


def gated_port(slope=1):
    """It runs the two branches, and their norms of equal weights, in the other order."""
    return Model(
        lambda m, x: m.c(m.e(m.a(x)) * (slope * m.d(m.b(x))).tanh()),
        c=linear(3), d=nn.LayerNorm(6), e=nn.LayerNorm(6), b=linear(1), a=linear(2),
    )  # fmt: skip


def twice():
    return Model(lambda m, x: m.act(m.fc(m.act(m.fc(x)))), fc=linear(1), act=nn.Tanh())


def packed():
    return Model(
        lambda m, x: m.out(attend(*m.mix(x).chunk(3, -1))), mix=linear(1, 2, 3), out=linear(4)
    )


def split(key=2, value=3):
    return Model(
        lambda m, x: m.o(attend(m.q(x), m.k(x), m.v(x))),
        v=linear(value), k=linear(key), q=linear(1), o=linear(4),
    )  # fmt: skip


def tied(*names):
    layers = {name: linear(1, bias=False) for name in names}
    layers[names[1]].weight = layers[names[0]].weight
    first, second = sorted(names)
    return Model(lambda m, x: getattr(m, second)(getattr(m, first)(x).tanh()), **layers)


def with_buffer(model):
    model.register_buffer("table", torch.ones(3))
    return model


class HandWrittenNorm(nn.Module):
    def __init__(self, unbiased=False):
        super().__init__()
        self.unbiased = unbiased
        self.gamma, self.beta = nn.Parameter(torch.ones(6)), nn.Parameter(torch.zeros(6))

    def forward(self, x):
        variance = x.var(-1, self.unbiased, keepdim=True)
        return (x - x.mean(-1, keepdim=True)) * (variance + 1e-5).rsqrt() * self.gamma + self.beta


def mlp_port(**changes):
    layers = {"a": linear(1), "f": nn.GELU(), "b": linear(2), "n": nn.LayerNorm(6), "c": linear(3)}
    return chain(**{name: layer for name, layer in (layers | changes).items() if layer is not None})


RIGHT = {
    "extra wrappers": lambda: (mlp(), chain(net=chain(inner=mlp_port(b=chain(only=linear(2)))))),
    "functional activation": lambda: (
        mlp(),
        Model(
            lambda m, x: m.z(m.w(m.y(functional.gelu(m.x(x))))),
            z=linear(3), y=linear(2), x=linear(1), w=nn.LayerNorm(6),
        ),
    ),
    "names that are shifted by one": lambda: (
        mlp(),
        chain(fc0=linear(1), act=nn.GELU(), fc1=linear(2), norm=nn.LayerNorm(6), fc2=linear(3)),
    ),
    "branches in another order": lambda: (gated(), gated_port()),
    "a layer called twice": lambda: (
        twice(),
        Model(lambda m, x: m.b(m.fc(m.a(m.fc(x)))), fc=linear(1), a=nn.Tanh(), b=nn.Tanh()),
    ),
    "packed against split": lambda: (packed(), split()),
    "a transposed weight": lambda: (chain(a=linear(1, width=4)), chain(b=raw(1, width=4))),
    "a transposed square weight": lambda: (mlp(), mlp_port(b=raw(2))),
    "a hand-written norm": lambda: (mlp(), mlp_port(n=HandWrittenNorm())),
    "a tie defined from the other end": lambda: (tied("a", "b"), tied("y", "x")),
    "a constant buffer": lambda: (mlp(), with_buffer(mlp_port())),
    "a leading axis of 1": lambda: (
        Model(lambda m, x: x * m.table, table=nn.Parameter(values(1, 1, 5, 6))),
        Model(lambda m, x: x * m.gains, gains=nn.Parameter(values(1, 5, 6))),
    ),
    "a residual sum inside the block": lambda: (
        Model(lambda m, x: m.out(x + m.block(x)), block=mlp(), out=linear(4)),
        chain(unit=Model(lambda m, x: x + m.branch(x), branch=mlp_port()), last=linear(4)),
    ),
    "an activation inside the block": lambda: (
        chain(block=mlp(), act=nn.Tanh(), out=linear(4)),
        chain(unit=mlp_port(end=nn.Tanh()), last=linear(4)),
    ),
    "flattened positions": lambda: (mlp(), Model(lambda m, x: m.n(x.flatten(0, 1)), n=mlp_port())),
    "time first": lambda: (mlp(), Model(lambda m, x: m.n(x.transpose(0, 1)), n=mlp_port())),
}  # fmt: skip


def copies(activation, bias=True):
    return chain(a=linear(1, bias=bias), f=nn.Tanh(), b=linear(1, bias=bias), g=activation)


def scaled_input():
    return Model(lambda m, x: m.n(x / 255), n=mlp_port())


def dropping_gelu():
    return Model(lambda _, x: functional.dropout(functional.gelu(x), 0.3))


# The words that the verdict must have, and then the first difference's phase and two layers.
START = "initial weights"
WRONG = {
    "GELU in a and SiLU in b|forward|act|f": lambda: (mlp(), mlp_port(f=nn.SiLU())),
    "Only a runs act (GELU)|forward|fc2|b": lambda: (mlp(), mlp_port(f=None)),
    "Only b runs end (Tanh)|forward||": lambda: (mlp(), mlp_port(end=nn.Tanh())),
    f"b lacks norm.bias|{START}|norm|None": lambda: (mlp(), mlp_port(n=None)),
    f"--ignore fc2.bias|{START}|fc2|None": lambda: (mlp(), mlp_port(b=linear(2, bias=False))),
    f"[6] in a and [4] in b|{START}|fc3|c": lambda: (mlp(), mlp_port(c=linear(3, width=4))),
    f"in 2 of 8 tensors|{START}|fc2|b": lambda: (mlp(), mlp_port(b=linear(9))),
    "crosswise|forward|fc1|b": lambda: (mlp(), mlp_port(a=linear(2), b=linear(1))),
    "over n - 1|forward|norm|n": lambda: (mlp(), mlp_port(n=HandWrittenNorm(unbiased=True))),
    "a transposition|forward|fc2|b": lambda: (mlp(), mlp_port(b=raw(2, transposed=False))),
    "no gradient in b|backward|fc2|b": lambda: (mlp(), mlp_port(b=linear(2).requires_grad_(False))),
    "0.003922 times|forward|fc1|n.a": lambda: (mlp(), scaled_input()),
    "input differs|forward|down|c": lambda: (gated(), gated_port(slope=2)),
    "input differs|forward|out|o": lambda: (packed(), split(key=3, value=2)),
    f"a lacks b.bias|{START}|None|b": lambda: (twice(), copies(nn.Tanh())),
    f"a lacks b.weight|{START}|None|b": lambda: (tied("a", "b"), copies(nn.Identity(), False)),
    "Only a runs fc, call 2|forward||": lambda: (twice(), chain(a=linear(1), f=nn.Tanh())),
    "b drops here at the rate 0.3|forward|act|f": lambda: (mlp(), mlp_port(f=dropping_gelu())),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_port_passes(check, case):
    result = check(*RIGHT[case]())
    assert result.verdict.startswith("No difference"), result.verdict
    updated = {each.modules for each in result.checks if each.phase == "optimizer"}
    assert updated
    assert updated <= {pair.modules for pair in result.pairs}
    assert not [each for each in result.leftovers if each.what.startswith("parameter")]


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_port_fails_at_its_fault(check, case):
    words, *place = case.split("|")
    result = check(*WRONG[case]())
    first = result.first_difference
    assert words in result.cause, result.verdict
    assert [first.phase, *map(str, first.modules)] == place, result.verdict


def test_the_pairs_and_the_leftovers_are_listed(check):
    result = check(packed(), split())
    assert {pair.modules for pair in result.pairs} == {
        ("mix", "q"), ("mix", "k"), ("mix", "v"), ("out", "o"), ("", ""),
    }  # fmt: skip
    result = check(*RIGHT["functional activation"]())
    assert [(each.run, each.name, each.what) for each in result.leftovers] == [("a", "act", "GELU")]


def two_gains(first, second):
    """Nothing tells the two apart once the fault has changed their gradients."""
    parts = {name: nn.Parameter(torch.ones(6)) for name in (first, second)}
    power = 2 if first == "scale" else 3
    return Model(lambda m, x: (x * getattr(m, first)) ** power * getattr(m, second), **parts)


def test_an_ambiguous_pairing_asks_and_a_rename_settles_it(check):
    result = check(two_gains("scale", "gain"), two_gains("u", "v"))
    assert "ambiguous" in result.verdict
    (question,) = result.questions
    assert "gain, scale (a)" in question
    assert "--rename gain=u" in question
    for rename in "scale=u", "u=scale":
        result = check(two_gains("scale", "gain"), two_gains("u", "v"), rename=[rename])
        assert (result.questions, result.first_difference.phase) == ([], "forward")


def test_a_rename_with_a_star_overrules_the_values(check):
    original = chain(blocks=nn.Sequential(linear(1), linear(2)))
    port = chain(layers=nn.Sequential(linear(2), linear(1)))
    first = check(original, port, rename=["blocks.*=layers.*"]).first_difference
    assert (first.phase, first.modules) == ("initial weights", ("blocks.0", "layers.0"))


def test_ignoring_leaves_out_a_layer_and_its_partner_but_hides_no_effect(check):
    def with_probe(seed, name):
        return Model(
            lambda m, x: (getattr(m, name)(x), m.net(x))[1], net=mlp(), **{name: linear(seed)}
        )

    assert check(with_probe(7, "probe"), chain(net=mlp())).first_difference
    assert not check(with_probe(7, "probe"), chain(net=mlp()), ignore=["pro*"]).first_difference
    assert not check(with_probe(7, "probe"), with_probe(8, "spy"), ignore=["spy"]).first_difference
    result = check(mlp(), mlp_port(b=linear(9)), ignore=["fc2"])
    assert result.first_difference.modules == ("norm", "n")


def test_a_comparison_that_paired_nothing_fails(check):
    assert "nothing was paired" in check(mlp(), mlp(), ignore=["*"]).verdict
    assert "nothing was paired" in check(mlp(), mlp(), ignore=["fc*", "norm"]).verdict


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        ({"rename": ["fc1"]}, "a name from each run"),
        ({"rename": ["fc*=a"]}, r"as many \*"),
        ({"rename": ["fc11=a"]}, "is called 'fc11'. Try: fc1"),
        ({"rename": ["fc1=fc2"]}, "two names of one run"),
        ({"ignore": ["nrom"]}, "is called 'nrom'. Try: norm"),
    ],
)
def test_a_hint_that_fits_nothing_is_refused(check, hints, words):
    with pytest.raises(polymp.SetupError, match=words):
        check(mlp(), mlp_port(), **hints)


def test_another_dropout_rate_is_a_difference_with_no_flag(tmp_path):
    for name, rate in ("a", 0.9), ("b", 0.1):
        model, x = mlp_port(drop=nn.Dropout(rate)), values(0, 4, 6)
        with polymp.record(model, tmp_path / name) as recording:
            model(x).sum().backward()
            recording.step(0.0)
    result = compare(*(Trace.read(tmp_path / name, name) for name in "ab"))
    assert (result.first_difference.module, result.first_difference.phase) == ("drop", "forward")
    assert "0.9 in a and 0.1 in b" in result.cause


def test_dropout_has_the_same_masks_in_a_layer_a_function_or_another_shape(check):
    def by_function(rate):
        return mlp_port(d=Model(lambda _, x: functional.dropout(x.flatten(1), rate).view_as(x)))

    assert not check(mlp_port(out=nn.Dropout(0.2)), by_function(0.2)).first_difference
    assert "0.2 in a and 0.3 in b" in check(by_function(0.2), by_function(0.3)).cause
    result = check(by_function(0.2), by_function(0.3), dropout=False)
    assert "Not compared: dropout, which was off" in result.verdict


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.drop_prob = rate

    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(1 - self.drop_prob)


def test_dropout_that_no_mask_reaches_is_compared_by_its_rate_or_fails(check):
    def recurrent(rate):
        torch.manual_seed(0)
        return Model(lambda m, x: m.d(x)[0], d=nn.GRU(6, 6, 2, dropout=rate))

    for build in recurrent, lambda rate: mlp_port(d=DropPath(rate)):
        assert "the dropout in d, but for its rate" in check(build(0.5), build(0.5)).omissions
        assert "0.5 in a and 0.4 in b" in check(build(0.5), build(0.4)).cause
    noisy = (mlp_port(n=Model(lambda _, x: x + torch.randn_like(x))) for _ in "ab")
    assert "a draws from its framework's own generator" in check(*noisy).cause


class ByHand:
    """An optimizer whose settings no recording can read."""

    def __init__(self, parameters):
        self.parameters, self.param_groups = list(parameters), [{"lr": 0.01}]

    def step(self):
        for each in self.parameters:
            each.data -= self.param_groups[0]["lr"] * each.grad

    def zero_grad(self):
        for each in self.parameters:
            each.grad = None


@pytest.mark.parametrize(
    ("optimizer_of", "factor"),
    [(torch.optim.Adam, 10), (torch.optim.Adam, 1.001), (ByHand, 0.1), (ByHand, 1.2)],
)
def test_a_rate_that_is_wrong_from_a_late_step_on_is_a_difference(trace, optimizer_of, factor):
    def change_rate(step, model, optimizer):
        optimizer.param_groups[0]["lr"] *= factor if step == 12 else 1

    options = {"steps": 30, "optimizer_of": optimizer_of}
    original = trace(mlp(), "a", **options)
    result = compare(original, trace(mlp_port(), "b", after=change_rate, **options))
    assert (result.first_difference.step, result.first_difference.phase) == (13, "optimizer")
    assert ("a different learning rate: 0.001 in a" in result.cause) == (optimizer_of is not ByHand)
    assert any("settings" in each for each in result.omissions) == (optimizer_of is ByHand)


def test_a_weight_that_is_changed_in_the_last_step_is_a_difference(trace):
    def shrink(step, model, optimizer):
        model.b.weight.data *= 0.99 if step == 30 else 1

    original = trace(mlp(), "a", steps=30)
    first = compare(original, trace(mlp_port(), "b", steps=30, after=shrink)).first_difference
    assert (first.step, first.modules, first.tensor) == (30, ("fc2", "b"), "update of weight")


def test_a_new_optimizer_is_found(tmp_path):
    def run(name, momentum):
        model = mlp()
        with polymp.record(model, tmp_path / name) as recording:
            for step in range(6):
                if step in (0, 2):
                    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum * step)
                model(values(step, 4, 6)).sum().backward()
                recording.step(0.0)
                optimizer.step()
        assert "step" not in vars(optimizer)
        return Trace.read(tmp_path / name, name)

    assert "momentum: 0.2 in a and 0.4 in b" in compare(run("a", 0.1), run("b", 0.2)).cause


@pytest.mark.parametrize("context", [torch.no_grad, torch.enable_grad])
def test_a_loops_evaluations_are_compared(trace, context):
    def evaluate(step, model, optimizer):
        with context():
            model.eval()(values(0, 2, 6))
            model(values(1, 2, 6))
        model.train()

    def build(factor, from_call=0):
        calls = itertools.count()
        return mlp_port(
            f=Model(lambda m, x: x if m.training or next(calls) < from_call else x * factor)
        )

    original = trace(build(1), "a", after=evaluate)
    result = compare(original, trace(build(1), "b", after=evaluate))
    assert result.verdict.endswith("3 steps (b against a)")
    first = compare(original, trace(build(2), "b", after=evaluate)).first_difference
    assert (first.step, first.phase, first.module) == (1, "evaluation", "f")
    first = compare(original, trace(build(1.1, 5), "b", after=evaluate)).first_difference
    assert (first.step, first.phase, first.module) == (3, "evaluation", "")
    assert compare(original, trace(build(2), "b")).omissions == ["6 of the 6 evaluations in a"]


def test_the_verdict_says_how_much_was_ignored(check):
    def build():
        return chain(block=mlp(), head=linear(4))

    verdict = check(build(), build(), ignore=["block"]).verdict
    assert "Not compared: 8 of 10 weights and 6 of 8 layer calls, by --ignore" in verdict


def test_a_loop_under_autocast_gets_its_tolerances_and_the_right_pairs(trace):
    def flat():
        return chain(
            block=Model(lambda m, x: x + m.b(m.a(x)), a=linear(1), b=linear(2)), c=linear(3)
        )

    def nested(sign=1):
        inner = nn.Sequential(linear(1), linear(2))
        return chain(unit=Model(lambda m, x: x + sign * m.inner(x), inner=inner), c=linear(3))

    half = {"around": lambda: torch.autocast("cpu", torch.bfloat16), "steps": 12}
    original, port = trace(flat(), "a", steps=12), trace(nested(), "b", **half)
    for result in compare(original, port), compare(port, original):
        assert result.verdict.startswith("No difference"), result.verdict
        assert {"block", "unit"} in [set(pair.modules) for pair in result.pairs]
        assert "b ran in bf16, which has wide tolerances." in result.notes
    assert compare(original, trace(nested(-1), "b", **half)).first_difference.phase == "forward"


@pytest.mark.parametrize(("gap", "differs"), [(1e-8, False), (1e-5, True)])
def test_a_loss_near_zero_may_keep_the_rounding_of_its_terms(trace, gap, differs):
    def with_loss(name, loss):
        found = trace(mlp(), name, steps=12)
        return replace(found, records=[replace(each, loss=loss) for each in found.records])

    assert (
        bool(compare(with_loss("a", 1e-6), with_loss("b", 1e-6 + gap)).first_difference) == differs
    )


def test_the_models_own_result_is_compared_even_if_the_loss_ignores_it(check):
    original, port = mlp(), Model(lambda m, x: 1 - m.n(x), n=mlp_port())
    assert '--ignore "(model)"' in check(original, port).cause


def test_a_batch_may_be_passed_in_another_order_or_not_at_all(trace):
    original = trace(mlp(), "a", batch=lambda x: (x, x[:, 0]), steps=12)
    for batch in lambda x: {"y": x[:, 0], "x": x}, lambda x: None:
        result = compare(original, trace(mlp_port(), "b", batch=batch, steps=12))
        assert not result.first_difference, result.verdict
    assert "the data" in result.omissions
    result = compare(original, trace(mlp_port(), "b", batch=lambda x: (x, x[:, 1]), steps=12))
    assert (result.first_difference.phase, result.cause[:16]) == ("data", "different inputs")


def test_other_inputs_steps_or_clipping_are_named(trace):
    original = trace(mlp(), "a", batch=lambda x: None)
    other = trace(mlp_port(), "b", batch=lambda x: None, shape=(5, 4, 6))
    assert "different inputs" in compare(original, other).cause
    assert "a has 3 steps" in compare(original, trace(mlp_port(), "b", steps=2)).cause
    clipped = trace(
        mlp_port(), "b", before=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01)
    )
    assert "call recording.step before" in compare(original, clipped).cause
    on, off = (trace(mlp_port(d=nn.Dropout()), *each) for each in (("a", True), ("b", False)))
    assert "only a was recorded with dropout on" in compare(on, off).cause


def with_relu(flips=False, leaks=False):
    """The input nearest to zero may change its sign, as by rounding, or only pass a gradient."""

    def nearest(x):
        return x == x[x < 0].max()

    def up(m, x):
        y = m.linear(x)
        return y - (2 * flips * nearest(y) * y).detach() * (y.abs() < 1e-4)

    relu = Model(lambda _, x: x.relu() + leaks * nearest(x) * (x - x.detach()))
    return chain(up=Model(up, linear=linear(1, width=64)), relu=relu, norm=nn.LayerNorm(64))


def test_only_a_recorded_change_of_sign_widens_tolerances_and_it_hides_no_optimizer(trace):
    def compared(port, optimizer_of=torch.optim.Adam, other_optimizer_of=None):
        options = {"shape": (512, 6), "steps": 5}
        return compare(
            trace(with_relu(), "a", optimizer_of=optimizer_of, **options),
            trace(port, "b", optimizer_of=other_optimizer_of or optimizer_of, **options),
        )

    result = compared(with_relu(flips=True))
    assert "small differences from step 1 on" in result.verdict, result.verdict
    result = compared(with_relu(leaks=True))
    assert (result.first_difference.phase, result.cause[:8]) == ("backward", "rounding")
    wrong = compared(
        with_relu(True), other_optimizer_of=lambda p: torch.optim.Adam(p, betas=(0.9, 0.99))
    )
    assert (wrong.first_difference.phase, "beta2" in wrong.cause) == ("optimizer", True)
    assert compared(with_relu(True), ByHand).cause.startswith("rounding")


def test_control_characters_in_names_reach_no_report(check, capsys):
    names = {"\x1b[2J": nn.Identity(), "bell\a\r": linear(9)}
    result = check(mlp(), mlp_port(c=None, **names))
    for part in reports.terminal(result):
        Console(markup=False, color_system=None, width=200).print(part)
    for report in capsys.readouterr().out, reports.junit([result]).decode():
        assert not {"\x1b", "\a", "\r"} & set(report)
        assert r"\x1b[2J" in report
        assert r"bell\x07\r" in report
