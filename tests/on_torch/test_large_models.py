"""transformers' own models: split over ranks with no change to their code, and built deferred."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import transformers

import polymp
from polymp.native import deferring

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
CONFIGS = {
    "llama": DECODER,
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "qwen3": DECODER | {"head_dim": 8},
    "gpt2": SIZES | NO_DROPOUT | {"n_positions": 40, "bos_token_id": 0, "eos_token_id": 0},
}
EPS = 1e-3  # a smaller one turns float32's rounding of tiny gradients into whole steps
IDS = torch.tensor(np.random.default_rng(0).integers(0, 50, (5, 4, 9)))
MASK = (torch.arange(9) >= torch.tensor([[0], [3], [0], [1]])).long()


def build(name, **changes):
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_fn(model, batch):
    return model(batch[0], attention_mask=batch[1], labels=batch[0]).loss


def follows_its_plain_loop(name, layout, folder, checkpointing=False, **options):
    mesh = polymp.init(seed=0, **{layout: 2})
    torch.manual_seed(0)
    plain = build(name)
    model, optimizer = copy.deepcopy(plain), torch.optim.AdamW(plain.parameters(), 1e-2, eps=EPS)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.AdamW(1e-2, eps=EPS), **options)
    for ids in IDS:
        optimizer.zero_grad()
        (loss := loss_fn(plain, (ids, MASK))).backward()
        optimizer.step()
        assert trainer.step((ids, MASK)).loss == pytest.approx(loss.item(), abs=1e-5)
    assert trainer.plan()["weight_bytes"] < 0.75 * 4 * plain.num_parameters()
    expected = plain(IDS[0]).logits
    predicted = trainer.predict(lambda model, ids: model(ids).logits, IDS[0])
    torch.testing.assert_close(predicted, expected, rtol=0, atol=1e-4)
    whole = trainer.whole_model()
    if mesh.rank == 0:
        whole.save_pretrained(folder)
        for each in whole, type(plain).from_pretrained(folder):
            torch.testing.assert_close(each(IDS[0]).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", ["tp", "pp"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_stock_model_follows_its_plain_loop(on_two_ranks, name, layout, tmp_path):
    case = {"name": name, "layout": layout, "folder": tmp_path, "micro_batch_size": 2}
    on_two_ranks("test_large_models", "follows_its_plain_loop", **case)


@pytest.mark.parametrize("layout", ["tp", "pp"])
@pytest.mark.parametrize("options", [{"checkpointing": True}, {"recompute": "layers.?"}], ids=str)
def test_it_does_so_with_recomputation(on_two_ranks, layout, options, tmp_path):
    case = {"name": "qwen3", "layout": layout, "folder": tmp_path}
    on_two_ranks("test_large_models", "follows_its_plain_loop", **case, **options)


def refuses_what_cannot_be_split():
    polymp.init(tp=2)
    with pytest.raises(polymp.SetupError, match=r"layers.0.self_attn.k_proj has 1 heads"):
        polymp.Trainer(build("llama", num_key_value_heads=1), loss_fn)
    model = build("llama")
    model.model.layers[1].mlp.up_proj = torch.nn.Sequential(torch.nn.Linear(32, 48))
    with pytest.raises(polymp.SetupError, match=r"layers.1.mlp.up_proj, a Sequential"):
        polymp.Trainer(model, loss_fn)
    polymp.init(pp=2)
    with pytest.raises(polymp.SetupError, match=r"model.layers has only 1 blocks"):
        polymp.Trainer(build("llama", num_hidden_layers=1), loss_fn)


def test_what_cannot_be_split_is_refused_by_name(on_two_ranks):
    on_two_ranks("test_large_models", "refuses_what_cannot_be_split")


def is_the_same_when_deferred(name, layout, zero, **changes):
    def outcome(building):
        polymp.init(seed=1, **layout)
        with building:
            model = build(name, pad_token_id=3, **changes)
        waiting, next_number = len(deferring.unfilled(model)), torch.rand(1)
        trainer = polymp.Trainer(model, loss_fn, zero=zero)
        return waiting, (next_number, trainer.state_dict(), trainer.step((IDS[0], MASK)).loss)

    (waiting, found), (_, expected) = map(outcome, deferred_and_whole())
    assert waiting >= 3 * 4
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def deferred_and_whole():
    return polymp.deferred_weights(), contextlib.nullcontext()


@pytest.mark.parametrize(
    ("name", "layout", "zero", "changes"),
    [
        ("llama", {}, 3, {}),
        ("llama", {}, 3, {"dtype": "bfloat16"}),
        ("gpt2", {}, 1, {}),
        ("gpt2", {"tp": 2}, 0, {}),
        ("qwen2", {"pp": 2}, 0, {}),
    ],
)
def test_a_deferred_stock_model_equals_one_built_whole(on_two_ranks, name, layout, zero, changes):
    case = {"name": name, "layout": layout, "zero": zero, **changes}
    on_two_ranks("test_large_models", "is_the_same_when_deferred", **case)


class OwnInitialisation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.portable, self.scaled = polymp.nn.Linear(40, 40), torch.nn.Linear(40, 40)
        self.read = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(40, 40))
        self.encoder = torch.nn.TransformerEncoder(
            torch.nn.TransformerEncoderLayer(40, 2, 40), 2, enable_nested_tensor=False
        )
        self.table = torch.empty(40, 40).uniform_()
        self.portable.weight.data[:2].normal_(generator=torch.Generator().manual_seed(5))
        self.scaled.weight.data.t()[3].mul_(torch.arange(40))
        torch.nn.init.trunc_normal_(self.encoder.layers[1].linear1.weight)


def test_a_models_own_initialisation_is_kept():
    def outcome(building):
        polymp.init(seed=1)
        with building:
            model = OwnInitialisation()
        waiting = [slot.name for slot in deferring.unfilled(model)]
        return waiting, (polymp.Trainer(model, loss_fn).state_dict(), model.table)

    (waiting, found), (_, expected) = map(outcome, deferred_and_whole())
    assert {"portable.weight", "scaled.weight"} <= set(waiting)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_deferred_stock_model_takes_a_pretrained_folder(tmp_path):
    (whole := build("qwen2")).save_pretrained(tmp_path)
    with polymp.deferred_weights():
        model = build("qwen2")
    polymp.load_weights(model, tmp_path)
    with pytest.raises(polymp.SetupError, match="cannot be used yet"):
        model(IDS[0])
    torch.testing.assert_close(polymp.Trainer(model, loss_fn).state_dict(), whole.state_dict())
