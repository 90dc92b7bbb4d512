"""Tiny models of many architectures, each with a function that makes a batch of some size.

`ARCHITECTURES[name]()` gives the model, and `batch(rows, length)` the keyword arguments for it.
Dropout is off, so that training on another framework can follow PyTorch's losses.
"""

import functools

import torch
import transformers
from torch import nn

VOCABULARY = 50
ARCHITECTURES = {}


def architecture(function):
    ARCHITECTURES[function.__name__] = function
    return function


def ids(rows, length):
    return torch.randint(4, VOCABULARY, (rows, length))


def text(rows, length):
    tokens, mask = ids(rows, length), torch.ones(rows, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def classified_text(rows, length):
    return text(rows, length) | {"labels": torch.randint(2, (rows,))}


def translation(rows, length):
    return text(rows, length) | {"labels": ids(rows, length - 3)}


def images(rows, length, side=None):
    shape = (side, side) if side else (4 * length, 4 * length + 8)
    return {"pixel_values": torch.randn(rows, 3, *shape), "labels": torch.randint(2, (rows,))}


def square_images(rows, length):
    return images(rows, length, 32)


def speech(rows, length):
    return {"input_features": torch.randn(rows, 8, 24), "labels": ids(rows, length)}


def from_transformers(name, class_name, batch, **settings):
    def build():
        kind = getattr(transformers, class_name)
        config = kind.config_class(**settings)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return kind(config), batch

    ARCHITECTURES[name] = build


BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
ENCODER = BLOCKS | TOKENS | {"max_position_embeddings": 64}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
GPT = TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
TWO_STACKS = TOKENS | {"d_model": 32, "decoder_start_token_id": 2}
for stack in ("encoder", "decoder"):
    TWO_STACKS |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 4, f"{stack}_ffn_dim": 48}

from_transformers("gpt2", "GPT2LMHeadModel", text, **GPT)
from_transformers("bert", "BertForMaskedLM", text, **ENCODER)
from_transformers(
    "distilbert", "DistilBertForSequenceClassification", classified_text,
    **TOKENS, dim=32, hidden_dim=48, n_layers=2, n_heads=4,
)  # fmt: skip
from_transformers("roberta", "RobertaForMaskedLM", text, **ENCODER)
from_transformers("t5", "T5ForConditionalGeneration", translation, **T5, decoder_start_token_id=0)
from_transformers("bart", "BartForConditionalGeneration", translation, **TWO_STACKS)
from_transformers("llama", "LlamaForCausalLM", text, **DECODER)
from_transformers("qwen2", "Qwen2ForCausalLM", text, **DECODER)
from_transformers("qwen3", "Qwen3ForCausalLM", text, **DECODER)
from_transformers("mistral", "MistralForCausalLM", text, **DECODER, sliding_window=6)
from_transformers("gemma", "GemmaForCausalLM", text, **DECODER)
from_transformers(
    "vit", "ViTForImageClassification", square_images, **BLOCKS, image_size=32, patch_size=8
)
from_transformers(
    "resnet", "ResNetForImageClassification", images,
    embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1],
)  # fmt: skip
from_transformers(
    "convnext", "ConvNextForImageClassification", images,
    num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5,
)  # fmt: skip
from_transformers(
    "whisper", "WhisperForConditionalGeneration", speech,
    **TWO_STACKS, num_mel_bins=8, max_source_positions=12, max_target_positions=64,
)  # fmt: skip


class Tagger(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embedding, self.body, self.head = (
            nn.Embedding(VOCABULARY, 32),
            body,
            nn.Linear(32, VOCABULARY),
        )

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        if isinstance(self.body, nn.TransformerEncoder):
            x = self.body(x, src_key_padding_mask=attention_mask == 0)
        else:
            x = self.body(x)[0]
        logits = self.head(x)
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


class DenseMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 32)) for _ in range(4)
        )

    def forward(self, x):
        scores, chosen = self.router(x).topk(2)
        gates = x.new_zeros(*x.shape[:2], 4).scatter(-1, chosen, scores.softmax(-1))
        results = torch.stack([expert(x) for expert in self.experts], -1)
        return torch.einsum("blde,ble->bld", results, gates), gates


@architecture
def transformer_encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True)
    return Tagger(nn.TransformerEncoder(layer, 2)), text


@architecture
def lstm():
    return Tagger(nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True)), text


@architecture
def mixture_of_experts():
    return Tagger(DenseMixture()), text


class Classifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixel_values, labels):
        logits = self.network(pixel_values)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def from_timm(name, batch, **settings):
    import timm

    return Classifier(timm.create_model(name, num_classes=2, **settings)), batch


ARCHITECTURES["timm_vit"] = functools.partial(
    from_timm, "vit_tiny_patch16_224", square_images, img_size=32, depth=2, embed_dim=24
)
ARCHITECTURES["timm_swin"] = functools.partial(
    from_timm, "swin_tiny_patch4_window7_224", square_images,
    img_size=32, window_size=2, embed_dim=8, depths=(2, 1), num_heads=(2, 4), drop_path_rate=0.0,
)  # fmt: skip


@architecture
def timm_efficientnet():
    model, batch = from_timm("test_efficientnet", lambda rows, length: images(rows, 2 * length))
    # A later batch norm cancels these, so Adam would move them by rounding errors alone.
    for name in "2.0.bn2", "3.0.bn3", "4.0.bn3":
        model.network.blocks.get_submodule(name).bias.requires_grad_(False)
    return model, batch


class Denoiser(nn.Module):
    def __init__(self, unet):
        super().__init__()
        self.unet = unet

    def forward(self, sample, timestep, noise):
        return {"loss": nn.functional.mse_loss(self.unet(sample, timestep).sample, noise)}


@architecture
def unet():
    import diffusers

    def noisy(rows, length):
        shape = rows, 3, length // 2 * 2, length // 2 * 2 + 2
        timestep = torch.randint(100, (rows,))
        return {"sample": torch.randn(shape), "timestep": timestep, "noise": torch.randn(shape)}

    network = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return Denoiser(network), noisy


def captioned_images(rows, length):
    rows = 3  # CLIP's loss calls len() on its logits, which fixes the batch's size
    pixels = square_images(rows, length)["pixel_values"]
    return {"input_ids": ids(rows, length), "pixel_values": pixels, "return_loss": True}


def segmented_images(rows, length):
    pixels = images(rows, length)["pixel_values"]
    return {"pixel_values": pixels, "labels": torch.randint(2, pixels[:, 0].shape)}


def sounds(rows, length):
    labels = torch.arange(rows).clamp(max=1)  # unbalanced, so that there is something to learn
    return {"input_values": torch.randn(rows, 20 * length), "labels": labels}


from_transformers("opt", "OPTForCausalLM", text, **ENCODER, ffn_dim=48, word_embed_proj_dim=32)
from_transformers("gpt_neox", "GPTNeoXForCausalLM", text, **ENCODER)
from_transformers("bloom", "BloomForCausalLM", text, **TOKENS, hidden_size=32, n_layer=2, n_head=4)
from_transformers("gemma2", "Gemma2ForCausalLM", text, **DECODER, sliding_window=6)
from_transformers("phi3", "Phi3ForCausalLM", text, **DECODER)
from_transformers(
    "mixtral", "MixtralForCausalLM", text,
    **DECODER, num_local_experts=4, experts_implementation="batched_mm",
)  # fmt: skip
from_transformers("albert", "AlbertForMaskedLM", text, **ENCODER, embedding_size=16)
from_transformers(
    "deberta_v2", "DebertaV2ForMaskedLM", text, **ENCODER,
    relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8,
)  # fmt: skip
from_transformers(
    "clip", "CLIPModel", captioned_images, projection_dim=16,
    text_config=ENCODER, vision_config=BLOCKS | {"image_size": 32, "patch_size": 8},
)  # fmt: skip
from_transformers(
    "segformer", "SegformerForSemanticSegmentation", segmented_images,
    num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16],
    patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
    decoder_hidden_size=16,
)  # fmt: skip
from_transformers(
    "wav2vec2", "Wav2Vec2ForSequenceClassification", sounds, **BLOCKS,
    conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], classifier_proj_size=8,
    num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, apply_spec_augment=False,
)  # fmt: skip
from_transformers("falcon", "FalconForCausalLM", text, **BLOCKS, **TOKENS)
from_transformers("gptj", "GPTJForCausalLM", text, **GPT, rotary_dim=4)
from_transformers("gemma3", "Gemma3ForCausalLM", text, **DECODER, sliding_window=6)
from_transformers(
    "mamba", "MambaForCausalLM", lambda rows, _: text(rows, 6),  # its loop fixes the length
    **TOKENS, hidden_size=16, num_hidden_layers=2,
)  # fmt: skip
from_transformers("mpnet", "MPNetForMaskedLM", text, **ENCODER)
from_transformers(
    "modernbert", "ModernBertForMaskedLM", text,
    **ENCODER, local_attention=4, cls_token_id=0, sep_token_id=2,
)  # fmt: skip
from_transformers("pegasus", "PegasusForConditionalGeneration", translation, **TWO_STACKS)
from_transformers(
    "dinov2", "Dinov2ForImageClassification", square_images,
    hidden_size=32, num_hidden_layers=2, num_attention_heads=4, image_size=48, patch_size=8,
)  # fmt: skip
from_transformers(
    "beit", "BeitForImageClassification", square_images,
    **BLOCKS, image_size=32, patch_size=8, use_relative_position_bias=True,
)  # fmt: skip
from_transformers(
    "swinv2", "Swinv2ForImageClassification", square_images,
    image_size=32, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4,
)  # fmt: skip
from_transformers(
    "regnet", "RegNetForImageClassification", images,
    embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8,
)  # fmt: skip
from_transformers(
    "wavlm", "WavLMForSequenceClassification", sounds, **BLOCKS,
    conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], classifier_proj_size=8,
    num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, apply_spec_augment=False,
)  # fmt: skip
