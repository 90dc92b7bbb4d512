"""Checkpoints that transformers wrote, against transformers."""

import itertools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import polymp
from polymp import models
from polymp.models import generation
from polymp.models.export import export_hub_folder

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = [
    {"family": "qwen2", **WINDOW},
    {"family": "qwen3", "head_dim": 16, "attention_bias": True},
    {"family": "mistral", "sliding_window": 5},
]


def saved_model(folder, dtype=torch.float32, shard_size="1GB", family="llama", **settings):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=37,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)  # or else biases and norms would do nothing
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return loaded(folder)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def change_config(folder, without=(), **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: settings[k] for k in settings.keys() - without})
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"shard_size": "20KB", "dtype": torch.bfloat16},
        {"tie_word_embeddings": True, "pad_token_id": 3, "dtype": torch.float16},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
        *FAMILIES,
    ],
    ids=lambda settings: settings.get("family") or next(iter(settings)),
)
def test_logits_and_gradients_match(tmp_path, settings):
    theirs, ours = saved_model(tmp_path, **settings), models.load_llama(tmp_path)
    ids = torch.arange(37)[None]
    expected, actual = theirs(ids).logits, ours(ids)
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=5e-5)
    for logits in (expected, actual):
        logits.square().mean().backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=6e-6, rtol=6e-6)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": {"rope_type": "default", "rope_theta": 20.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": LLAMA3}),
        ("llama", {"rope_theta": 20.0, "rope_parameters": {"rope_type": "default"}}),
        ("llama", {"rope_theta": 20.0, "rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 16}),
        ("qwen2", {"sliding_window": 5, "max_window_layers": 0, "without": ["layer_types"]}),
        ("qwen2", {**WINDOW, "attention_bias": True, "without": ["layer_types"]}),
        ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"without": ["head_dim"]}),
        ("mistral", {"sliding_window": 1, "mlp_bias": True}),
    ],
)
def test_a_config_means_what_it_does_in_transformers(tmp_path, family, changes):
    saved_model(tmp_path, family=family)
    change_config(tmp_path, **changes)
    ids = torch.arange(37)[None]
    expected = loaded(tmp_path)(ids).logits
    torch.testing.assert_close(models.load_llama(tmp_path)(ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, *FAMILIES], ids=lambda each: each.get("family"))
def test_generating_with_the_cache_gives_transformers_tokens(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(generation, "_PROMPT_PART", 7)
    theirs, prompt = saved_model(tmp_path, eos_token_id=None, **settings), list(range(3, 20))
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=30)[0, len(prompt) :]
    model, lengths = models.load_llama(tmp_path), []
    model.model.norm.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    tokens = itertools.islice(generation.Generator(model).tokens(prompt), 30)
    assert list(tokens) == expected.tolist()
    assert lengths == [7, 7, 3, *[1] * 29]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (9, 0.8)])
def test_the_scores_to_draw_from_are_transformers(top_k, top_p):
    logits, earlier = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), [1, 2, 3, 7]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(top_k or 30),
        transformers.TopPLogitsWarper(top_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), logits.clone())
    found = generation.Sampling(0.7, 0, top_k, top_p, 1.3).scores(logits[0].numpy(), earlier)
    torch.testing.assert_close(torch.tensor(found).float(), expected[0])


def test_a_temperature_draws_from_the_softmax(tmp_path):
    logits = saved_model(tmp_path)(torch.tensor([[3, 4]])).logits[0, -1].detach()
    generator = generation.Generator(models.load_llama(tmp_path))
    samplings = (generation.Sampling(0.5, seed) for seed in range(500))
    draws = torch.tensor([next(generator.tokens([3, 4], each)) for each in samplings])
    shares = draws.bincount(minlength=37) / 500
    torch.testing.assert_close(shares, (logits / 0.5).softmax(0), atol=0.06, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
@pytest.mark.parametrize("window", [None, 3])
def test_a_model_made_from_its_config_is_the_same_in_transformers(tmp_path, family, window):
    config = models.LlamaConfig(37, 32, 40, 2, 4, model_type=family, sliding_window=window)
    model, ids = models.Llama(config), torch.arange(37)[None]
    arrays = {name: each.numpy() for name, each in model.state_dict().items()}
    export_hub_folder(
        tmp_path, arrays.items(), len(arrays), config.to_dict({}), {}, overwrite=False
    )
    torch.testing.assert_close(loaded(tmp_path)(ids).logits, model(ids), atol=1e-5, rtol=0)
    assert models.load_llama(tmp_path)(ids).equal(model(ids))


def test_either_name_of_a_tied_weight_loads(tmp_path):
    theirs = saved_model(tmp_path, tie_word_embeddings=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors")
    assert models.load_llama(tmp_path).model.embed_tokens.weight.equal(theirs.lm_head.weight)


def test_weights_that_do_not_fit_are_all_listed(tmp_path):
    saved_model(tmp_path, tie_word_embeddings=True)
    change_config(tmp_path, tie_word_embeddings=False, num_hidden_layers=1, vocab_size=38)
    listed = r"(?s)missing: lm_head.*unexpected: model\.layers\.1.*\(37, 32\), not \(38, 32\)"
    with pytest.raises(polymp.SetupError, match=listed):
        models.load_llama(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(polymp.SetupError, match=r"Cannot read .*model\.safetensors"):
        models.load_llama(tmp_path)


def test_a_stock_model_trains_unchanged(tmp_path):
    ids = torch.arange(36).reshape(2, 18)
    theirs = saved_model(tmp_path).train()
    trainer = polymp.Trainer(saved_model(tmp_path).train(), lambda m, x: m(x, labels=x).loss)
    optimizer = torch.optim.AdamW(theirs.parameters())
    for _ in range(3):
        loss = theirs(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step(ids).loss == pytest.approx(loss.item(), abs=6e-6)


@pytest.mark.parametrize("emulate", [False, True])
def test_a_stock_model_runs_in_bf16(tmp_path, emulate):
    model, ids = saved_model(tmp_path), torch.arange(36)[None]
    output = polymp.PrecisionWrapper(model, "bf16", emulate=emulate)(ids, labels=ids)
    assert type(output) is type(model(ids))
    assert output.logits.equal(output.logits.bfloat16().float())
    assert output.loss.item() == pytest.approx(model(ids, labels=ids).loss.item(), abs=0.04)


@pytest.mark.parametrize("pretrained", [True, False])
def test_an_exported_checkpoint_loads_in_transformers(run, tmp_path, pretrained):
    saved_model(tmp_path / "start", tie_word_embeddings=True)
    (tmp_path / "start" / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}')
    (tmp_path / "start" / "tokenizer.json").write_text("{}")
    (tmp_path / "start" / "tokenizer.model").write_bytes(b"pieces")
    model = models.load_llama(tmp_path / "start" if pretrained else "tiny")
    trainer, ids = polymp.Trainer(model, models.next_token_loss), torch.arange(36).reshape(2, 18)
    trainer.step({"tokens": ids, "targets": ids})
    trainer.save(tmp_path / "run")
    run("-m", "polymp", "convert", tmp_path / "run", tmp_path / "out", "--to", "hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=4e-5, rtol=4e-5)
    assert (theirs.generation_config.top_k == 7) == pretrained
    assert (tmp_path / "out" / "tokenizer.model").exists() == pretrained


def test_the_llamas_loss_has_a_second_derivative_and_shows_a_global_hook_its_logits():
    polymp.init(seed=0)
    model = models.Llama(models.LlamaConfig(11, 8, 8, 1, 2))
    ids = torch.arange(2 * 1100).reshape(-1, 2) % 11  # more than one chunk
    batch, weight = {"tokens": ids, "targets": ids.flip(0)}, model.lm_head.weight

    def second_derivative():
        (first,) = torch.autograd.grad(
            models.next_token_loss(model, batch), weight, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), [weight, model.model.norm.weight])

    chunked, shapes = second_derivative(), {}
    with torch.nn.modules.module.register_module_forward_hook(
        lambda layer, _, output: shapes.update({layer: getattr(output, "shape", None)})
    ):
        torch.testing.assert_close(chunked, second_derivative())
    assert shapes[model.lm_head] == (1100, 2, 11)
