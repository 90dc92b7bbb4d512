"""Features of PyTorch and transformers under sharding. Each `check_` function runs on two ranks."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations

import polymp


def own_rows(tensor):
    mesh = polymp.current_mesh()
    return tensor.chunk(mesh.dp_size)[mesh.dp_rank]


def assert_follows_a_plain_loop(make, loss_fn, batch, **options):
    torch.manual_seed(0)
    plain = make()
    torch.manual_seed(0)
    trainer = polymp.Trainer(make(), loss_fn, optimizer=polymp.SGD(0.1), **options)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_fn(plain, batch).backward()
        optimizer.step()
        trainer.step(own_rows(batch))
    torch.testing.assert_close(trainer.state_dict(), dict(plain.state_dict()), atol=1e-5, rtol=1e-5)
    return trainer, plain


def squares(model, x):
    return model(x).square().mean()


def language_loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=19, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config)


IDS = torch.arange(24).reshape(4, 6) % 19


def check_same_dropout_of_gpt2():
    def norms(checkpoints=False, options=None, **layout):
        polymp.init(**layout)
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=19, n_embd=16, n_layer=2, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        if checkpoints:
            model.gradient_checkpointing_enable()
        trainer = polymp.Trainer(model, language_loss, **{"same_dropout": True, **(options or {})})
        return [trainer.step(own_rows(IDS)).grad_norm for _ in range(2)]

    expected = pytest.approx(norms(), rel=1e-5)
    assert norms(checkpoints=True) == expected
    assert norms(pp=2, options={"micro_batch_size": 1}) == expected
    assert norms(tp=2) == expected
    assert norms(options={"same_dropout": False}) != expected


def check_gradient_checkpointing_under_zero_3():
    for reentrant in True, False:

        def make(reentrant=reentrant):
            model = llama()
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            return model

        assert_follows_a_plain_loop(make, language_loss, IDS, zero=3)


def check_parametrizations_under_zero_3():
    x = torch.linspace(-1, 1, 12).reshape(4, 3)
    kinds = parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm
    for kind, recompute in itertools.product((*kinds, parametrizations.orthogonal), (False, "0")):

        def make(kind=kind):
            return nn.Sequential(kind(nn.Linear(3, 3)), nn.Tanh(), nn.Linear(3, 1))

        trainer, plain = assert_follows_a_plain_loop(make, squares, x, zero=3, recompute=recompute)
        torch.testing.assert_close(trainer.whole_model().eval()(x), plain.eval()(x))


def check_sparse_and_limited_embeddings():
    for options, zero in itertools.product(({"sparse": True}, {"max_norm": 1.0}), range(4)):

        def make(options=options):
            return nn.Sequential(nn.Embedding(19, 3, **options), nn.Linear(3, 1))

        assert_follows_a_plain_loop(make, squares, IDS, zero=zero)


def check_a_sparse_buffer():
    class Graph(nn.Linear):
        def __init__(self):
            super().__init__(3, 1)
            self.register_buffer("edges", torch.eye(3).flip(0).to_sparse())

        def forward(self, x):
            return super().forward(torch.sparse.mm(self.edges, x.T).T)

    assert_follows_a_plain_loop(Graph, squares, torch.linspace(-1, 1, 12).reshape(4, 3), zero=3)


def check_channels_last_with_the_buffer_and_fused_adamw():
    torch.manual_seed(0)
    plain, x = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), torch.randn(4, 3, 5, 5)
    model = copy.deepcopy(plain)
    buffer = polymp.FusedAllReduceBuffer(model.parameters())
    ours, theirs = (torch.optim.AdamW(m.parameters(), 0.1, fused=True) for m in (model, plain))
    for _ in range(3):
        squares(plain, x).backward()
        squares(model, own_rows(x)).backward()
        buffer.finish()
        assert model.weight.grad.stride() == model.weight.stride() != (12, 4, 2, 1)
        ours.step()
        theirs.step()
        theirs.zero_grad()
        buffer.zero()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


def check_a_hook_on_a_block_runs_once_under_pipeline_parallel():
    def hooked():
        model = llama()
        for block in model.model.layers:
            block.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.1, *inputs[1:]))
            block.register_forward_hook(lambda _, __, output: output * 2)
        return model

    polymp.init(pp=2)
    assert_follows_a_plain_loop(hooked, language_loss, IDS)


def check_a_norm_over_all_heads_is_refused_under_tensor_parallel():
    polymp.init(tp=2)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.CohereConfig(
        vocab_size=19, num_attention_heads=2, use_qk_norm=True, **sizes
    )
    trainer = polymp.Trainer(transformers.CohereForCausalLM(config), language_loss)
    with pytest.raises(polymp.SetupError, match=r"runs whole, but not split|Splitting the model"):
        trainer.step(IDS)


def check_saving_and_generating(folder):
    plan = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], "column")
    plan |= dict.fromkeys(["o_proj", "down_proj"], "row")
    for tp in 1, 2:
        mesh = polymp.init(tp=tp)
        torch.manual_seed(0)
        model = polymp.parallelize(llama(), plan)
        trainer = polymp.Trainer(model, language_loss, optimizer=polymp.AdamW(0.05), zero=3)
        trainer.step(IDS)
        if tp == 1:
            with pytest.raises(polymp.SetupError, match="whole_model"):
                model.generate(IDS, max_new_tokens=1)
            with pytest.raises(polymp.SetupError, match="whole_model"):
                model.save_pretrained(f"{folder}/shards-{mesh.rank}")
        logits = trainer.predict(lambda m, ids: m(ids), IDS).logits
        whole = trainer.whole_model()
        if mesh.rank == 0:
            whole.save_pretrained(f"{folder}/{tp}")
            loaded = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/{tp}")
            torch.testing.assert_close(loaded(IDS).logits, logits)
            texts = [each.generate(IDS[:1], max_new_tokens=4) for each in (whole, loaded)]
            assert torch.equal(*texts)


@pytest.mark.parametrize("check", [name for name in dir() if name.startswith("check_")])
def test_on_two_ranks(on_two_ranks, tmp_path, check):
    arguments = {"folder": str(tmp_path)} if check == "check_saving_and_generating" else {}
    on_two_ranks("test_sharded_models", check, **arguments)
