"""Half precision on what only PyTorch has: sparse and complex tensors, and transformers."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import polymp
from polymp.conformance.samples import module

each_mode = pytest.mark.parametrize("emulate", [False, True])
half_precisions = pytest.mark.parametrize("precision", ["bf16", "fp16"])
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def assert_near(actual, expected):
    """As near as bf16 allows, where a lost or misplaced value is off by about 1."""
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.05)


@each_mode
@half_precisions
def test_a_sparse_embedding_keeps_its_sparse_gradient_and_trains(precision, emulate):
    model, ids = nn.Embedding(5, 2, sparse=True), torch.tensor([1, 3, 1])
    polymp.PrecisionWrapper(model, precision, emulate=emulate)(ids).sum().backward()
    counts = torch.tensor([0.0, 2, 0, 1, 0])[:, None].expand(5, 2)
    assert model.weight.grad.is_sparse
    assert model.weight.grad.to_dense().equal(counts)
    model.zero_grad()
    expected = model.weight.detach() - 0.1 * counts
    options = {"precision": precision, "emulate": emulate, "loss_scale": polymp.LossScaler(8)}
    polymp.Trainer(model, lambda m, x: m(x).sum(), optimizer=polymp.SGD(0.1), **options).step(ids)
    torch.testing.assert_close(model.weight.detach(), expected)


@each_mode
def test_a_bag_and_a_functional_embedding_renorm_their_rows(emulate):
    def forward(self, ids, factors):
        rows = functional.embedding(ids, self.table, max_norm=1.0, sparse=True)
        return self.bag(ids, per_sample_weights=factors) + rows.sum(1)

    model = module(forward, table=[[3.0, 4.0]], bag=nn.EmbeddingBag(1, 2, 1.0, mode="sum"))
    model.bag.weight.data = torch.tensor([[3.0, 4.0]])
    y = polymp.PrecisionWrapper(model, emulate=emulate)(torch.tensor([[0]]), torch.tensor([[2.0]]))
    y.sum().backward()
    assert_near(y, torch.tensor([[1.8, 2.4]]))
    for table in model.table, model.bag.weight:
        torch.testing.assert_close(table.detach(), torch.tensor([[0.6, 0.8]]))


@each_mode
def test_a_model_may_assign_to_its_weights(emulate):
    def forward(self, x):
        with torch.no_grad():
            self.decayed *= 0.999
        return self.inner(x) * self.decayed

    def clip(layer, _):
        layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)

    model = module(forward, decayed=[1.0], inner=nn.Linear(3, 3))
    model.inner.register_forward_pre_hook(clip)
    plain, x = copy.deepcopy(model), torch.ones(1, 3)
    assert_near(polymp.PrecisionWrapper(model, emulate=emulate)(x), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_a_write_in_a_compiled_layer_reaches_the_weight():
    def forward(self, x):
        with torch.no_grad():
            self.table[0] = 0.0
        return x * self.table

    model = nn.Sequential(module(forward, table=[1.0, 2.0]))
    trainer = polymp.Trainer(model, lambda m, x: m(x).sum(), precision="bf16", compile="0")
    assert trainer.step(torch.ones(1, 2)).loss == 2
    assert trainer.plan()["compiled"] == ["0"]
    assert model[0].table[0].item() == pytest.approx(-1e-3)  # 0, and then AdamW's first update


@each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_rounds_its_products_again(emulate, reentrant):
    def run(call, trains):
        def forward(self, x):
            return call(lambda h: torch.tanh(h @ self.w) @ self.w, self.inner(x))

        torch.manual_seed(0)
        model, x = module(forward, w=torch.randn(4, 4), inner=nn.Linear(4, 4)), torch.randn(3, 4)
        if not trains:
            polymp.PrecisionWrapper(model, emulate=emulate)(x).sum().backward()
            return gradients(model)
        options = {"precision": "bf16", "emulate": emulate, "optimizer": polymp.SGD(1.0)}
        polymp.Trainer(model, lambda m, x: m(x).sum(), **options).step(x)
        return model.state_dict()

    recomputing = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=reentrant)
    for trains in False, True:
        expected = run(lambda function, x: function(x), trains)
        torch.testing.assert_close(run(recomputing, trains), expected, atol=0, rtol=0)
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_emulation_rounds_a_functional_product_as_autocast_does():
    def forward(self, x):
        scores = torch.einsum("ij,kj->ik", functional.linear(x, self.w, self.b), self.w)
        return torch.addmm(self.b, scores, self.w.T)

    model, x = module(forward, w=torch.randn(4, 4), b=torch.randn(4)), torch.randn(3, 4)
    with torch.autocast("cpu"):
        expected = model(x).float()
    assert polymp.PrecisionWrapper(model, emulate=True)(x).equal(expected)


@each_mode
def test_a_gated_norm_of_transformers_runs_in_fp32(emulate):
    model, x, gate = Qwen3NextRMSNormGated(8), torch.randn(2, 8), torch.randn(2, 8)
    nn.init.normal_(model.weight)
    assert polymp.PrecisionWrapper(model, emulate=emulate)(x, gate).equal(model(x, gate))


@each_mode
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_complex_tensors_pass(emulate):
    def forward(self, graph, x, wave):
        mixed = graph.to_dense() @ self.inner(x)
        spectrum = wave * self.filter * torch.view_as_complex(self.pairs)
        return mixed, spectrum, graph

    model = module(forward, inner=nn.Linear(2, 2), pairs=[[1.0, 2.0], [0.5, 0.25]])
    model.filter = nn.Parameter(torch.tensor([1 + 1j, 2 - 1j]))
    wave = torch.tensor([1.001 + 2j, 3j])
    for graph in torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr():
        plain, inputs = copy.deepcopy(model), (graph, torch.randn(3, 2), wave)
        outputs = polymp.PrecisionWrapper(model, emulate=emulate)(*inputs)
        expected = plain(*inputs)
        assert_near(outputs, expected)
        assert outputs[1].equal(expected[1])
        for mixed, spectrum, _ in outputs, expected:
            (mixed.sum() + spectrum.abs().sum()).backward()
        assert_near(gradients(model), gradients(plain))
        model.zero_grad()


@each_mode
@half_precisions
def test_stock_attention_takes_a_row_that_is_all_masked(precision, emulate):
    model, x = nn.MultiheadAttention(4, 1), torch.randn(2, 1, 4)
    mask = torch.tensor([[0, LOWEST], [LOWEST, LOWEST]])
    _, weights = polymp.PrecisionWrapper(model, precision, emulate=emulate)(x, x, x, attn_mask=mask)
    assert weights.tolist() == [[[1, 0], [0.5, 0.5]]]


def bert(attention):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.BertConfig(num_hidden_layers=1, attn_implementation=attention, **sizes)
    return transformers.BertModel(config).eval()


def gpt2(attention="sdpa"):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
    tokens = {"bos_token_id": None, "eos_token_id": None, "use_cache": False}
    config = transformers.GPT2Config(attn_implementation=attention, **rates, **sizes, **tokens)
    return transformers.GPT2LMHeadModel(config)


@each_mode
@half_precisions
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_masks_that_transformers_builds_stay_finite(stored, attention, precision, emulate):
    ids, mask = torch.arange(6).reshape(2, 3), torch.tensor([[0, 1, 1], [0, 0, 0]])
    for model in bert(attention), gpt2(attention):
        wrapped = polymp.PrecisionWrapper(model.to(stored), precision, emulate=emulate)
        y = wrapped(ids, attention_mask=mask)[0]
        assert y.isfinite().all()
        assert_near(y[0, 1:], model.float()(ids, attention_mask=mask)[0][0, 1:])


@each_mode
@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing_changes_no_gradient(reentrant, emulate):
    plain, ids = gpt2(), torch.arange(10).reshape(2, 5)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in model, plain:
        polymp.PrecisionWrapper(each, emulate=emulate)(ids, labels=ids).loss.backward()
    torch.testing.assert_close(gradients(model), gradients(plain), atol=0, rtol=0)


@each_mode
def test_transformers_methods_work_through_a_wrapper(tmp_path, emulate):
    model = gpt2().eval()
    wrapped = polymp.PrecisionWrapper(model, emulate=emulate)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    logits = wrapped.generate(torch.tensor([[1, 2]]), **options).logits[0]
    assert logits.equal(logits.bfloat16().float())
    wrapped.resize_token_embeddings(13, mean_resizing=False)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert wrapped.config.vocab_size == 13
    wrapped.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert not loaded.lm_head.weight.equal(loaded.lm_head.weight.bfloat16().float())


@each_mode
def test_a_recurrent_layer_is_in_fp32_again_after_a_call(emulate):
    model, x = nn.GRU(3, 3), torch.randn(4, 2, 3)
    expected = model(x)[0]
    y = polymp.PrecisionWrapper(model, emulate=emulate)(x)[0]
    y.sum().backward()
    assert_near(y, expected)
    assert not y.equal(expected)
    assert copy.deepcopy(model)(x)[0].equal(expected)
    assert model(x)[0].equal(expected)


@each_mode
def test_a_sparse_product_runs_beside_a_norm(emulate):
    def forward(self, graph, x):
        return self.norm(torch.sparse.mm(graph, self.inner(x)))

    model = module(forward, inner=nn.Linear(3, 3), norm=nn.LayerNorm(3))
    inputs = torch.eye(4).to_sparse(), torch.randn(4, 3)
    assert_near(polymp.PrecisionWrapper(model, emulate=emulate)(*inputs), model(*inputs))


@each_mode
def test_a_lazy_layer_makes_its_weights_in_fp32(emulate):
    model, x = nn.LazyLinear(2), torch.randn(4, 3)
    assert_near(polymp.PrecisionWrapper(model, emulate=emulate)(x), model(x))
    assert not model.weight.equal(model.weight.bfloat16().float())


@each_mode
def test_a_wrapper_gives_each_samples_gradient_under_vmap(emulate):
    model = module(lambda self, x: x * self.factor, factor=[1.0])
    wrapped, x = polymp.PrecisionWrapper(model, emulate=emulate), torch.tensor([[2.0], [3.0]])

    def loss(weights, sample):
        return torch.func.functional_call(wrapped, weights, (sample,)).sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0))(dict(wrapped.named_parameters()), x)
    assert found["module.factor"].equal(x)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.usefixtures("without_kernels")
def test_a_compiled_layer_converts_its_frozen_bf16_weights(precision):
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).bfloat16().requires_grad_(False)
    plain, x = nn.Sequential(nn.Linear(4, 4), block), torch.randn(3, 4)
    model, options = copy.deepcopy(plain), {"precision": precision, "optimizer": polymp.SGD(0.1)}
    for each, compiled in (plain.float(), False), (model, model[1]):
        trainer = polymp.Trainer(
            each, lambda m, x: m(x)[:, 0].mean(), compile=compiled, loss_scale=False, **options
        )
        trainer.step(x)
    assert trainer.plan()["compiled"]
    assert model[1][0].weight.dtype == torch.bfloat16
    torch.testing.assert_close(trainer.state_dict(), plain.state_dict(), atol=1e-3, rtol=0)
