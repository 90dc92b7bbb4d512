"""The Llama and its loss. Its parameters have Hugging Face's names."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import polymp
from polymp import Tensor, nn, ops
from polymp.interfaces.compiler import replayable
from polymp.lora.adapting import adapters_of
from polymp.lora.files import Adapter
from polymp.models.cache import KeyValueCache
from polymp.models.config import LlamaConfig, window_of
from polymp.models.families import family_of
from polymp.models.joined import JoinedLinears
from polymp.native.patching import is_wrapped
from polymp.nn.parallel import join_columns
from polymp.nn.vocabulary import IGNORED, returning_loss
from polymp.numerics.policy import downcast
from polymp.ops.dot_product_attention import Packing


class Rotary(nn.Module):
    inv_freq: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        frequencies = polymp.tensor(config.rotary_frequencies())
        self.register_buffer("inv_freq", frequencies, persistent=False)

    def forward(self, *heads: Tensor, packing: Packing | None = None) -> list[Tensor]:
        """Rotate each `[batch, heads, length, width]` tensor by position, in float32."""
        if packing is None:
            cos, sin = self.tables(ops.arange(heads[0].shape[2], "float32"))
        else:
            cos, sin = self.tables(ops.unsqueeze(ops.astype(packing.positions, "float32"), 1))
        return [ops.rotary(x, cos, sin) for x in heads]

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = ops.unsqueeze(positions, -1) * self.inv_freq
        return ops.cos(angles), ops.sin(angles)


class SelfAttention(nn.Module):
    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        super().__init__()
        self.head_width, self.dropout = config.head_width, config.attention_dropout
        self.window, family = window, family_of(config.model_type)
        hidden, bias = config.hidden_size, config.attention_bias or family.query_key_value_bias
        queries = config.num_attention_heads * config.head_width
        keys = config.key_value_heads * config.head_width
        self.q_proj = nn.ColumnParallelLinear(hidden, queries, bias)
        self.k_proj = nn.ColumnParallelLinear(hidden, keys, bias)
        self.v_proj = nn.ColumnParallelLinear(hidden, keys, bias)
        self.o_proj = nn.RowParallelLinear(queries, hidden, config.attention_bias)
        self.normalizes_heads = family.query_key_norm
        if self.normalizes_heads:
            # Each tensor rank has other heads, so these weights' gradients are summed over the
            # ranks, just as they are when each has other positions.
            self.q_norm = nn.RMSNorm(self.head_width, config.rms_norm_eps, sequence_parallel=True)
            self.k_norm = nn.RMSNorm(self.head_width, config.rms_norm_eps, sequence_parallel=True)
        self.rotary_emb = Rotary(config)
        self.joined: JoinedLinears | None = None

    def forward(self, x: Tensor, context: KeyValueCache | Packing | None = None) -> Any:
        if self.joined:
            query, key, value = self.joined.split(self._by_head(self.joined(x)), 1)
        else:
            parts = join_columns(x, [self.q_proj, self.k_proj, self.v_proj])
            query, key, value = map(self._by_head, parts)
        if self.normalizes_heads:
            query, key = self.q_norm(query), self.k_norm(key)
        if isinstance(context, KeyValueCache):
            query, key = context.rotated(query, key)
            key, value = context.extend(self, downcast(key), value, self.window)
        else:
            query, key = self.rotary_emb(query, key, packing=context)
        dropout = self.dropout if self.training else 0.0
        if isinstance(context, Packing):
            heads = ops.packed_attention(
                query, key, value, context.starts, window=self.window, dropout=dropout
            )
        else:
            mask, causal = _visible(query.shape[2], key.shape[2], self.window)
            heads = ops.attention(query, key, value, mask, causal=causal, dropout=dropout)
        return self.o_proj(ops.flatten(ops.transpose(heads, 1, 2), 2))

    def _by_head(self, x: Tensor) -> Tensor:
        return ops.transpose(ops.reshape(x, (*x.shape[:2], -1, self.head_width)), 1, 2)


def _visible(queries: int, keys: int, window: int | None) -> tuple[Tensor | None, bool]:
    """Return attention's `mask` and `causal`, for queries at the last of the keys' positions."""
    if (window is None or keys <= window) and queries in (1, keys):
        # Without a mask, the fastest kernels can run. A compiler's lengths may be symbols.
        return None, bool(queries == keys)
    behind = ops.unsqueeze(ops.arange(queries) + (keys - queries), 1) - ops.arange(keys)
    return ops.logical_and(behind >= 0, behind < (window or keys)), False


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        outer, inner = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.ColumnParallelLinear(outer, inner, config.mlp_bias)
        self.up_proj = nn.ColumnParallelLinear(outer, inner, config.mlp_bias)
        self.down_proj = nn.RowParallelLinear(inner, outer, config.mlp_bias)
        self.joined: JoinedLinears | None = None

    def forward(self, x: Tensor) -> Any:
        if self.joined:
            gate, up = self.joined.split(self.joined(x), 2)
        else:
            gate, up = join_columns(x, [self.gate_proj, self.up_proj])
        return self.down_proj(ops.silu(gate) * up)


class DecoderLayer(nn.Module):
    def __init__(self, config: LlamaConfig, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, window)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def join_projections(self) -> None:
        """Make the linears that share an input one product, for generating text."""
        attention, mlp = self.self_attn, self.mlp
        both = [attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]
        parents: list[Any] = [attention, mlp]
        for parent, layers in zip(parents, both, strict=True):
            if not parent.joined and all(type(x) is nn.ColumnParallelLinear for x in layers):
                parent.joined = JoinedLinears(layers)

    def forward(self, x: Tensor, *context: KeyValueCache | Packing) -> Tensor:
        # The residual stream is float32, so native and emulated precision round in the same places.
        x = ops.astype(x, "float32")
        x = x + ops.astype(self.self_attn(self.input_layernorm(x), *context), "float32")
        return x + ops.astype(self.mlp(self.post_attention_layernorm(x)), "float32")


class Decoder(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.VocabParallelEmbedding(
            config.vocab_size,
            config.hidden_size,
            config.pad_token_id,
            init_std=config.initializer_range,
        )
        self.layers = nn.ModuleList(
            DecoderLayer(config, window_of(config, n)) for n in range(config.num_hidden_layers)
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, *context: KeyValueCache | Packing) -> Any:
        """With a cache, `ids` follow the earlier calls' tokens; a packing says where they lie."""
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, *context)
        return self.norm(x)


class Llama(nn.Module):
    """A Llama with fresh weights, which maps `[batch, length]` token ids to logits.

    The config's `model_type` makes it a Mistral, Qwen2 or Qwen3. Under tensor parallel, each rank
    gets its shard of the classes. `load_llama` reads pretrained weights.

    Args:
        config: The model's sizes.

    Raises:
        SetupError: The mesh's tensor ranks cannot share the heads or the hidden features equally.
    """

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        config.check_tensor_parallel(polymp.current_mesh().tp_size)
        self.config = config
        self.origin: tuple[str | None, Mapping[str, Any]] = None, {}
        """The folder or hub id that it came from, and all of the config there."""
        self.base: str | None = None
        """The folder, checkpoint or hub id of the weights that it was loaded from."""
        self.companions: dict[str, bytes] = {}
        """The files of its tokenizer, and its generation config."""
        self.model = Decoder(config)
        tied_to = self.model.embed_tokens if config.tie_word_embeddings else None
        self.lm_head = nn.VocabParallelHead(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def forward(self, ids: Tensor, starts: Tensor | None = None, keep: Tensor | None = None) -> Any:
        """`starts` and `keep` are as in a batch of `next_token_loss`."""
        return self._logits(self.model(ids, *_packing(ids, starts)), keep)

    def _logits(self, x: Tensor, keep: Tensor | None) -> Any:
        return self.lm_head(x) if keep is None else self.lm_head(x, keep)

    def _forward_stage(
        self,
        layers: Sequence[nn.Module],
        received: Tensor | None,
        ids: Tensor,
        starts: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Any:
        """What `forward` does, for one of the `pipeline_stages`."""
        x, context = ids if received is None else received, _packing(ids, starts)
        for layer in layers:
            if layer is self.lm_head:
                return self._logits(x, keep)
            x = layer(x, *context) if layer in list(self.model.layers) else layer(x)
        return x

    def checkpoint_info(self) -> dict[str, Any]:
        """The source and config that a checkpoint keeps, for exporting it later."""
        source, settings = self.origin
        return described(self, source, self.config.to_dict(settings), self.base)

    def checkpoint_files(self) -> dict[str, bytes]:
        """The tokenizer and generation config, of which a checkpoint keeps a copy."""
        return self.companions

    def recompute_layers(self) -> list[nn.Module]:
        """The decoder layers, which `recompute=True` and `compile=True` mean."""
        return list(self.model.layers)

    def pipeline_stages(self, count: int) -> list[list[nn.Module]]:
        """The layers of each of `count` stages, which share the decoder layers out evenly."""
        self.config.check_pipeline(count)
        blocks = list(self.model.layers)
        bounds = [len(blocks) * stage // count for stage in range(count + 1)]
        stages = [blocks[start:stop] for start, stop in itertools.pairwise(bounds)]
        stages[0].insert(0, self.model.embed_tokens)
        stages[-1] += [self.model.norm, self.lm_head]
        return stages


def described(
    model: nn.Module, source: str | None, config: Mapping[str, Any], base: str | None
) -> dict[str, Any]:
    """What a checkpoint keeps of a language model and its adapters."""
    found: dict[str, Any] = {"source": source, "config": config}
    if adapters := adapters_of(model):
        first = next(iter(adapters.values()))
        found["lora"] = vars(Adapter(first.rank, first.alpha, list(adapters), base))
    return found


def _packing(ids: Tensor, starts: Tensor | None) -> tuple[Packing, ...]:
    """The decoder layers' further arguments."""
    return () if starts is None else (Packing.of(starts, *ids.shape),)


@replayable
def next_token_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """A `loss_fn` for language models: the mean cross-entropy of each next token.

    A plain `Llama` computes it through `ops.linear_cross_entropy`, without its whole logits.

    Args:
        model: Any model that maps `[batch, length]` ids to `[batch, length, classes]` logits.
        batch: Has the ids under "tokens", and under "targets" the id that follows each, or -100
            where no loss is wanted. For a `Llama`, two more keys avoid work on padding. With
            "starts", as for `ops.packed_attention`, a row holds several sequences. "keep" has
            `[batch, count]` places in each row: the head runs only there, and "targets" has that
            shape too.

    Raises:
        SetupError: An id or a target is out of range, or the shapes do not match.

    Example:
        >>> from polymp import models
        >>> ids = polymp.tensor([[72, 105, 33]])
        >>> batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
        >>> loss = models.next_token_loss(models.load_llama("tiny"), batch)
        >>> 4 < polymp.to_numpy(loss).item() < 7  # near log(256)
        True
    """
    tokens, targets = batch["tokens"], batch["targets"]
    packed = {key: batch[key] for key in ("starts", "keep") if key in batch}
    is_in_a_graph = polymp.backend().runtime.is_tracing()  # which would not chunk the loss anyway
    if type(model) is Llama and not is_in_a_graph and _nothing_reads_the_logits(model):
        # The head computes the loss, rather than being skipped, so that it works in a pipeline.
        with returning_loss(model.lm_head, ops.reshape(targets, packed.get("keep", tokens).shape)):
            loss: Tensor = model(tokens, **packed)
        return loss
    logits = ops.flatten(model(tokens, **packed), 0, 1)
    return ops.vocab_parallel_cross_entropy(logits, ops.flatten(targets), ignore_index=IGNORED)


def _nothing_reads_the_logits(model: Llama) -> bool:
    """Whether the head is a plain product, whose result no hook, cast or recording would see."""
    head, has_hooks = model.lm_head, polymp.backend().modules.has_hooks
    is_watched = any(is_wrapped(each) or has_hooks(each) for each in (model, head))
    is_plain = type(head) is nn.VocabParallelHead and not is_wrapped(head, "_linear")
    return is_plain and not (is_watched or head.gather_output)


def count_tokens(batch: Mapping[str, Any]) -> int:
    """The `count_fn` that goes with `next_token_loss`: how many targets are not -100."""
    return int((polymp.to_numpy(batch["targets"]) != IGNORED).sum())


next_token_loss.count_fn = count_tokens  # type: ignore[attr-defined]
