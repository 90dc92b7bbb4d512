"""What the results should be, in NumPy and float64. Nothing here uses polymp."""

import itertools
import math

import ml_dtypes
import numpy as np

FORMATS = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def rounded(x, precision):
    with np.errstate(over="ignore"):
        return np.asarray(x, np.float32).astype(FORMATS[precision]).astype(np.float32)


def fp8_rounded(x, format):
    largest = float(ml_dtypes.finfo(FP8[format]).max)
    return np.clip(np.float32(x), -largest, largest).astype(FP8[format]).astype(np.float32)


class Fp8Record:
    """One tensor's scaling, as the recipe describes it."""

    def __init__(self, format, scaling="delayed", window=16, margin=0, power_of_two=True):
        self.format, self.window, self.delayed = format, window, scaling == "delayed"
        self.top = np.float32(ml_dtypes.finfo(FP8[format]).max) / np.float32(2**margin)
        self.power_of_two, self.scale, self.history, self.seen = power_of_two, 1.0, [], []

    def scale_for(self, amax):
        if not 0 < amax < np.inf:
            return self.scale
        scale = self.top / np.float32(amax)
        return np.ldexp(np.float32(0.5), np.frexp(scale)[1]) if self.power_of_two else scale

    def cast(self, x):
        self.seen.append(abs(x).max())
        is_filled = self.delayed and len(self.history) >= self.window
        scale = self.scale if is_filled else self.scale_for(self.seen[-1])
        return fp8_rounded(np.float32(x) * np.float32(scale), self.format).astype(float) / scale

    def update(self):
        if self.seen and np.isfinite(self.seen).all():
            self.history.insert(0, max(self.seen))
            self.scale = self.scale_for(max(self.history[: self.window]))
        self.seen = []


def gradient(function, x, step=1e-6):
    """Of a scalar function, by central differences."""
    x, result = np.array(x, np.float64), np.zeros(np.shape(x))
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        result[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return result


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def cross_entropy(logits, labels):
    counted = labels != -100
    return -log_softmax(logits)[counted, labels[counted]].mean()


def normalize(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def rotate(x, angles):
    first, second = np.split(x, 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def attention(query, key, value, bias=0.0):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[-1]) + bias
    return np.exp(log_softmax(scores)) @ value


def causal_bias(rows, columns):
    return np.where(np.tri(rows, columns), 0, -np.inf)


def windows(x, kernel, stride, padding, filler=0.0):
    """`[batch, channels, rows, columns, kernel, kernel]`."""
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=filler)
    every = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), (2, 3))
    return every[:, :, ::stride, ::stride]


def conv2d(x, weight, stride=1, padding=0):
    return np.einsum("bchwij,ocij->bohw", windows(x, weight.shape[-1], stride, padding), weight)


def llama_loss(weights, config, tokens, targets):
    def project(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return rms_norm(x, weights[f"{name}.weight"], config.rms_norm_eps)

    def heads(x):
        return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)

    length, width = tokens.shape[1], config.hidden_size // config.num_attention_heads
    angles = np.outer(np.arange(length), config.rope_theta ** (-np.arange(0, width, 2) / width))
    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in (f"model.layers.{n}" for n in range(config.num_hidden_layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(project(h, f"{layer}.self_attn.{name}_proj")) for name in "qkv")
        mixed = attention(rotate(q, angles), rotate(k, angles), v, causal_bias(length, length))
        x = x + project(mixed.swapaxes(1, 2).reshape(x.shape), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        inner = silu(project(h, f"{layer}.mlp.gate_proj")) * project(h, f"{layer}.mlp.up_proj")
        x = x + project(inner, f"{layer}.mlp.down_proj")
    logits = project(norm(x, "model.norm"), "lm_head")
    return cross_entropy(logits.reshape(-1, config.vocab_size), targets.reshape(-1))


def mlp_loss(weights, batch):
    """Of `samples.mlp`: its mean squared error, and the gradients."""
    hidden = np.tanh(batch["x"] @ weights["0.weight"].T + weights["0.bias"])
    error = hidden @ weights["2.weight"].T + weights["2.bias"] - batch["y"]
    outer = 2 * error / error.size
    inner = outer @ weights["2.weight"] * (1 - hidden**2)
    gradients = {
        "0.weight": inner.T @ batch["x"],
        "0.bias": inner.sum(0),
        "2.weight": outer.T @ hidden,
        "2.bias": outer.sum(0),
    }
    return (error**2).mean(), gradients


def train_mlp(weights, batches, update, rates, max_norm=math.inf):
    """Each step's loss and gradient norm, and the final weights."""
    weights = {name: np.array(value, np.float64) for name, value in weights.items()}
    states, history = {name: {} for name in weights}, []
    for step, batch, lr in zip(itertools.count(1), batches, rates, strict=False):
        loss, gradients = mlp_loss(weights, batch)
        norm = math.sqrt(sum((each**2).sum() for each in gradients.values()))
        history.append((loss, norm))
        for name, each in gradients.items():
            clipped = each * min(1, max_norm / (norm + 1e-6))
            weights[name] = update(name, weights[name], clipped, states[name], step, lr)
    return history, weights


def adamw(decay=0.01, exempt=(), betas=(0.9, 0.999), eps=1e-8):
    def update(name, weight, grad, state, step, lr):
        state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * grad
        state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * grad**2
        mean, square = state["m"] / (1 - betas[0] ** step), state["v"] / (1 - betas[1] ** step)
        return weight - lr * (
            mean / (np.sqrt(square) + eps) + decay * weight * (name not in exempt)
        )

    return update


def sgd(momentum=0.0, decay=0.0, exempt=(), nesterov=False):
    def update(name, weight, grad, state, step, lr):
        grad = grad + decay * weight * (name not in exempt)
        state["v"] = momentum * state.get("v", 0) + grad
        return weight - lr * (grad + momentum * state["v"] if nesterov else state["v"])

    return update
