"""Small models from transformers, timm, torchvision and PEFT, without dropout."""

import numpy as np
import peft
import timm
import torch
import torchvision
import transformers as hf
from stock_checks import DECAY, EPS, LR, ROWS, Stock, Zoo, integers, normal


def adamw(parameters):
    optimizer = torch.optim.AdamW(parameters, LR, eps=EPS, weight_decay=DECAY)
    return lambda: (optimizer.step(), optimizer.zero_grad())


ZOO = Zoo(torch.manual_seed, adamw)
follows_its_plain_loop, trains_in_bf16 = ZOO.follows_its_plain_loop, ZOO.trains_in_bf16

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def own_loss(model, batch):
    return model(**batch).loss


def text(**more):
    """Ids whose odd rows end in padding, so that the model builds a mask."""
    mask = np.ones((ROWS, 10), "int64")
    mask[1::2, 7:] = 0
    return {"input_ids": integers(50, 10), "attention_mask": mask, **more}


def language_model(model, blocks):
    return Stock(model, text(labels=integers(50, 10)), own_loss, blocks)


def classifier(model, blocks, size=32):
    def loss_fn(model, batch):
        return torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"])

    return Stock(model, {"images": normal(3, size, size), "labels": integers(3)}, loss_fn, blocks)


@ZOO.add
def bert():
    config = hf.BertConfig(vocab_size=50, **SMALL, **NO_DROPOUT, attn_implementation="eager")
    model = hf.BertForSequenceClassification(config)
    return Stock(model, text(labels=integers(2)), own_loss, type(model.bert.encoder.layer[0]))


@ZOO.add
def gpt2():
    off = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, **off, **ends)
    model = hf.GPT2LMHeadModel(config)
    return language_model(model, list(model.transformer.h))


@ZOO.add
def t5():
    sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    config = hf.T5Config(**sizes, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0)
    model = hf.T5ForConditionalGeneration(config)
    return language_model(model, type(model.encoder.block[0]))


@ZOO.add
def qwen3_with_its_own_checkpointing():
    config = hf.Qwen3Config(vocab_size=50, **SMALL, num_key_value_heads=2, head_dim=8)
    model = hf.Qwen3ForCausalLM(config)
    model.activation_checkpointing_enable()
    return language_model(model, type(model.model.layers[0].mlp))


@ZOO.add
def mixtral():
    config = hf.MixtralConfig(vocab_size=50, **SMALL, num_key_value_heads=2, num_local_experts=3)
    model = hf.MixtralForCausalLM(config)
    return language_model(model, type(model.model.layers[0]))


@ZOO.add
def llama_with_lora():
    config = hf.LlamaConfig(vocab_size=50, **SMALL, initializer_range=0.2)
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    base = hf.LlamaForCausalLM(config)
    return language_model(peft.get_peft_model(base, adapter), type(base.model.layers[0]))


@ZOO.add
def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sides = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    tokens = {f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")}
    small = {"vocab_size": 50, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10}
    config = hf.WhisperConfig(**small, **sides, **tokens)
    model = hf.WhisperForConditionalGeneration(config)
    batch = {"input_features": normal(8, 20), "labels": integers(50, 6)}
    return Stock(model, batch, own_loss, [*model.model.encoder.layers, *model.model.decoder.layers])


@ZOO.add
def wav2vec2():
    """Its positional convolution has a weight norm."""
    kinds = "hidden", "activation", "attention", "feat_proj", "final"
    convolutions = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    config = hf.Wav2Vec2Config(
        **SMALL,
        **convolutions,
        **{f"{kind}_dropout": 0.0 for kind in kinds},
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
        layerdrop=0.0,
        apply_spec_augment=False,
    )
    model = hf.Wav2Vec2ForSequenceClassification(config)
    batch = {"input_values": normal(120), "labels": integers(2)}
    return Stock(model, batch, own_loss, list(model.wav2vec2.encoder.layers))


@ZOO.add
def timm_vit():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
    model = timm.models.VisionTransformer(**sizes, num_classes=3)
    return classifier(model, list(model.blocks))


@ZOO.add
def timm_swin():
    sizes = {"img_size": 32, "embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4)}
    model = timm.models.SwinTransformer(**sizes, window_size=4, drop_path_rate=0, num_classes=3)
    return classifier(model, list(model.layers))


@ZOO.add
def timm_convnext():
    model = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 16, 16, 32), num_classes=3)
    return classifier(model, list(model.stages))


@ZOO.add
def timm_efficientnet():
    model = timm.create_model("test_efficientnet", num_classes=3)
    return classifier(model, list(model.blocks), size=64)


@ZOO.add
def torchvision_regnet_channels_last():
    sizes = torchvision.models.regnet.BlockParams([1, 1], [16, 32], [8, 8], [1, 1], [2, 2], 0.25)
    model = torchvision.models.RegNet(sizes, num_classes=3, stem_width=8)
    return classifier(model.to(memory_format=torch.channels_last), list(model.trunk_output))


@ZOO.add
def torchvision_vit():
    """It has PyTorch's MultiheadAttention, which reads a child's weights without calling it."""
    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": 32, "mlp_dim": 48}
    model = torchvision.models.VisionTransformer(32, 8, **sizes, num_classes=3)
    return classifier(model, list(model.encoder.layers))
