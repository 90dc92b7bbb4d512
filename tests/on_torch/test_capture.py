"""`save_model` and `load_model` on PyTorch, against the original models."""

import collections
import copy
import random
import re
import runpy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from varied_model import VariedModel, example

import polymp
from polymp.porting import pretrained, sample
from polymp.porting.folder import ModelFolder
from polymp.porting.source import source_of


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = VariedModel(), tmp_path_factory.mktemp("port") / "varied"
    model.blocks[1].eval()
    model(**example())["loss"].backward()
    inputs, before = example(), copy.deepcopy(model)
    gradients = {name: x.grad.clone() for name, x in model.named_parameters() if x.requires_grad}
    states = torch.get_rng_state(), random.getstate()
    report = polymp.save_model(model, folder, kwargs=inputs)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    names = "model folder report before gradients"
    return collections.namedtuple("Saved", names)(model, folder, report, before, gradients)


def test_the_original_is_left_as_it_was(saved):
    model, before = saved.model, saved.before
    assert [x.training for x in model.modules()] == [x.training for x in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    for name, gradient in saved.gradients.items():
        assert torch.equal(model.get_parameter(name).grad, gradient)
    assert not any(map(polymp.backend().modules.has_hooks, model.modules()))


def test_the_port_has_the_originals_layers_names_ties_and_modes(saved):
    def layers(model):
        every = model.named_modules(remove_duplicate=False)
        return [(name, type(layer).__name__, layer.training) for name, layer in every]

    port = polymp.load_model(saved.folder, check=True)
    assert layers(port) == layers(saved.model)
    torch.testing.assert_close(port.state_dict(), saved.model.state_dict(), rtol=0, atol=0)
    assert port.head.weight is port.embedding.weight
    assert port.same_shift is port.shift
    assert [n for n, x in port.named_parameters() if not x.requires_grad] == ["positions.weight"]
    assert type(port.blocks[0]) is type(port.blocks[2])
    assert type(port.blocks[0].qkv) is polymp.nn.Linear


def test_other_sizes_and_fewer_inputs_give_the_originals_results(saved):
    model, port = copy.deepcopy(saved.model).eval(), polymp.load_model(saved.folder).eval()
    for size in (1, 2), (7, 32):
        inputs = example(*size)
        found, expected = port(**inputs), model(**inputs)
        assert_close(found.loss, expected["loss"])
        assert found.states[1] is None
        assert found[0] is found["logits"]
    fewer = port(inputs["ids"])
    assert list(fewer) == ["logits", "states"]
    assert_close(fewer.logits, model(inputs["ids"], temperature=2.0)["logits"])


def test_each_layer_follows_its_own_mode(saved):
    port, x = polymp.load_model(saved.folder).eval(), torch.ones(2000, 1, 1)
    assert torch.equal(port.blocks[2].drop_path(x), x)
    dropped = port.blocks[2].drop_path.train()(x)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (example(2, 33), r"only where ids.shape\[1\] <= 32, but ids has shape \(2, 33\)"),
        ({"ids": torch.zeros(6, dtype=torch.int64)}, r"ids has shape \(6,\).* needs \[any, any\]"),
        ({"ids": torch.zeros(3, 6)}, "ids is float32, but the port needs int64"),
        ({"ids": [[1, 2]]}, "ids is a list"),
        ({"ids": None}, "The input ids is missing"),
        ({"temperature": 1.0}, "temperature is 1.0, but the port fixed it at 2.0"),
        ({"positions": 3}, "ported without positions"),
    ],
)
def test_a_call_that_the_port_does_not_cover_is_refused(saved, change, message):
    with pytest.raises(polymp.SetupError, match=message):
        polymp.load_model(saved.folder)(**example() | change)


def test_the_report_gives_the_checks_and_the_limits(saved):
    assert len(saved.report.checked) == 2
    for line in "a second size", "labels: int64 [any, any], optional", "ids.shape[1] <= 32":
        assert line in str(saved.report)


def test_a_folder_is_replaced_only_on_request(saved, tmp_path):
    with pytest.raises(polymp.SetupError, match="ask to overwrite"):
        polymp.save_model(saved.model, saved.folder, kwargs=example())
    (tmp_path / "notes.txt").touch()
    with pytest.raises(polymp.SetupError, match="is not just a ported model"):
        polymp.save_model(saved.model, tmp_path, kwargs=example(), overwrite=True)


class Calling(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.linear = function, nn.Linear(6, 6)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, self.linear(x))


def changes_in_place(self, x):
    early = x[:, 1:]
    x[:, 0] = 1.5
    x.transpose(1, 2)[:, 2:4] *= 3
    offsets = self.linear.bias.detach().clone()
    offsets.chunk(2)[1].add_(1)
    x += offsets * self.linear.bias.clone().mul_(2)
    x[x > 2] = 0
    return early.relu_(), x


def stops_gradients(self, x):
    with torch.no_grad():
        teacher = self.linear(x)
    with torch.autocast("cpu", enabled=False):
        return x * teacher


def needs_decompositions(self, x):
    y = torch.addcmul(x, x, functional.softshrink(x), value=2).lerp(x, 0.3)
    return functional.smooth_l1_loss(y, functional.normalize(x)), torch.baddbmm(x, x @ x.mT, x)


def computes_with_sizes(self, x):
    halved = functional.avg_pool1d(x.mT, 2)
    return halved * x.shape[1] ** -0.5 + torch.arange(1, halved.shape[2] + 1) / x.shape[0]


def masks_whole_rows(self, x):
    first = torch.arange(x.shape[1])[:, None]
    mask = torch.where(first == 0, torch.finfo(x.dtype).min, torch.where(first == 1, -torch.inf, 0))
    # PyTorch's own kernels disagree on the gradient of such rows.
    return x * functional.scaled_dot_product_attention(x, x, x, mask).detach()


Pair = collections.namedtuple("Pair", "first second")
CASES = {
    "changes in place": lambda: Calling(changes_in_place),
    "no_grad": lambda: Calling(stops_gradients),
    "decompositions": lambda: Calling(needs_decompositions),
    "sizes": lambda: Calling(computes_with_sizes),
    "masked rows": lambda: Calling(masks_whole_rows),
    "recurrent": lambda: Calling(lambda s, x: Pair(*s.gru(x)), gru=nn.GRU(6, 4, batch_first=True)),
    "weight norm": lambda: Calling(
        lambda s, x: s.inner(x), inner=nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_the_originals_at_a_third_size(case, tmp_path):
    torch.manual_seed(0)
    model, x = CASES[case](), torch.randn(2, 13, 6)
    polymp.save_model(model, tmp_path, (torch.randn(3, 8, 6),))
    results = []
    for each in polymp.load_model(tmp_path), model:
        outputs = each(x)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        sum(y.sin().sum() for y in outputs).backward()
        results.append((outputs, {name: p.grad for name, p in each.named_parameters()}))
    assert_close(*results)


def test_a_right_port_that_float32_cannot_judge_is_checked_in_float64(tmp_path):
    def cancelling(self, x):  # the port computes addcdiv in other steps, which round otherwise
        return (x + 10).addcdiv(x.exp() * 1e7, x.cos() + 2, value=0.3) - 0.3e7 * x.exp() / (
            x.cos() + 2
        )

    report = polymp.save_model(Calling(cancelling), tmp_path, (torch.randn(3, 8, 6),))
    assert "in float64" in report.checked[0]
    assert sample.tolerance_of(ModelFolder(tmp_path).sample()) > sample.TOLERANCE


def small(kind, **settings):
    torch.manual_seed(0)
    return kind(kind.config_class(vocab_size=50, **settings)).eval()


def ported_like_a_hub_model(model, folder):
    given = {key: torch.from_numpy(x) for key, x in pretrained.example_for(model).items()}
    polymp.save_model(model, folder / "port", kwargs=given)
    (folder / "source.py").write_text(source_of(ModelFolder(folder / "port").program))
    return polymp.load_model(folder / "port"), runpy.run_path(folder / "source.py")["load"](
        folder / "port"
    )


def test_a_mask_that_the_original_makes_from_the_ids_is_made_by_the_port(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = small(transformers.DPRQuestionEncoder, num_hidden_layers=1, **sizes)
    padded = torch.tensor([[5, 6, 7, 8], [9, 4, 0, 0]])
    for port in ported_like_a_hub_model(model, tmp_path):
        assert_close(port(padded).pooler_output, model(padded).pooler_output)


@pytest.mark.slow
def test_t5_takes_labels_alone_and_its_source_reads_well(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_layers": 2}
    model = small(transformers.T5ForConditionalGeneration, decoder_start_token_id=0, **sizes)
    ids, labels = (
        torch.tensor([[5, 6, 7, 8], [9, 4, 1, 0]]),
        torch.tensor([[3, 2, 1], [4, -100, -100]]),
    )
    for port in ported_like_a_hub_model(model, tmp_path):
        assert_close(
            port(ids, (ids > 0).long(), labels=labels).loss, model(ids, ids > 0, labels=labels).loss
        )
    with pytest.raises(
        polymp.SetupError, match=r"decoder_input_ids is missing\. Give it, or labels"
    ):
        polymp.load_model(tmp_path / "port")(ids)
    source = (tmp_path / "source.py").read_text()
    assert re.findall(r"class (\w*T5Attention)\(", source) == ["T5Attention"]
    assert not re.search(r"\bunsqueeze(_\d)? =", source)
    fresh = runpy.run_path(tmp_path / "source.py")["T5LayerNorm"](size=5)
    assert fresh.weight.tolist() == [1] * 5


class PadsAgainAndAgain(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.times, self.weight = times, nn.Parameter(torch.ones(()))

    def forward(self, x):
        for window in range(2, 2 + self.times):
            x = functional.pad(x, (0, -x.shape[1] % window + 1))
        return x * self.weight


@pytest.mark.parametrize(("times", "length"), [(1, None), (8, 10)])
def test_sizes_with_intricate_formulas_are_fixed_and_the_folder_loads(tmp_path, times, length):
    model, x = PadsAgainAndAgain(times), torch.randn(5, 10)
    polymp.save_model(model, tmp_path, (x[:3],))
    assert ModelFolder(tmp_path).program.signature.inputs["x"].shape == (None, length)
    assert_close(polymp.load_model(tmp_path)(x), model(x))


def test_a_hook_on_a_layer_becomes_part_of_it(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), torch.randn(5, 3)
    model[0].register_forward_hook(lambda layer, args, result: result * 2 + 1)
    # One row must not fix the batch's size, nor compiling change the names.
    polymp.save_model(torch.compile(model), tmp_path, (x[:1],))
    assert ModelFolder(tmp_path).program.signature.inputs["input"].shape == (None, 3)
    assert_close(polymp.load_model(tmp_path)(x), model(x))


def test_hooks_that_a_model_installs_as_it_runs_are_taken_off_again(tmp_path):
    def installing(self, x):
        if not hasattr(self, "is_hooked"):
            self.is_hooked = self.inner.register_forward_hook(lambda *_: None)
        return self.inner(x)

    model = Calling(installing, inner=nn.Tanh())
    polymp.save_model(model, tmp_path, (torch.randn(2, 6),))
    assert not hasattr(model, "is_hooked")
    assert not polymp.backend().modules.has_hooks(model.inner)
