"""Stand-ins for the kernels that only CUDA has, or that take more there than on a CPU."""

import torch

aten = torch.ops.aten


def scaled_mm(a, b, a_scale, b_scale, bias=None, result_scale=None, dtype=None, *_):
    """A card sums in float32, and a CPU in the result's dtype."""
    return (a.float() @ b.float() * a_scale * b_scale).to(dtype)


def vector_norm(x, *args, dtype=None):
    """A card adds in a tree, which loses far less than a CPU's running float32 sum."""
    return torch.linalg.vector_norm(x.double(), *args).to(dtype or x.dtype)


def widening(forward, backward):
    """CUDA's softmax can take float16 and give float32."""

    def run(x, dim, half_to_float):
        return forward(x.float() if half_to_float else x, dim, False)

    def run_backward(gradient, output, dim, dtype):
        return backward(gradient, output, dim, output.dtype).to(dtype)

    return {forward.__name__: run, backward.__name__: run_backward}


class Attention:
    """Causal attention over `[tokens, heads, width]`, within the sequences that `bounds` mark."""

    def __init__(self, query, key, value, bounds, dropout, seed, scale, behind):
        self.groups, self.dtype = query.shape[1] // key.shape[1], query.dtype
        self.query = query.float().transpose(0, 1)
        repeated = (x.float().repeat_interleave(self.groups, 1) for x in (key, value))
        self.key, self.value = (x.transpose(0, 1) for x in repeated)
        self.scale = query.shape[2] ** -0.5 if scale is None else scale
        places = torch.arange(len(query))
        sequences, distances = torch.bucketize(places, bounds, right=True), places[:, None] - places
        sees = (sequences[:, None] == sequences) & (distances >= 0)
        if behind is not None and behind >= 0:
            sees &= distances <= behind
        scores = self.query @ self.key.mT * self.scale
        self.weights = scores.masked_fill(~sees, -torch.inf).softmax(2)
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        self.kept = (noise >= dropout) / (1 - dropout)

    def output(self):
        return self._as_given(self.weights * self.kept @ self.value)

    def gradients(self, gradient):
        gradient = gradient.float().transpose(0, 1)
        of_weights = gradient @ self.value.mT * self.kept
        centred = of_weights - (of_weights * self.weights).sum(2, keepdim=True)
        of_scores = self.weights * centred * self.scale
        grouped = of_scores.mT @ self.query, (self.weights * self.kept).mT @ gradient
        summed = (x.unflatten(0, (-1, self.groups)).sum(1) for x in grouped)
        return tuple(map(self._as_given, (of_scores @ self.key, *summed)))

    def _as_given(self, x):
        return x.transpose(0, 1).to(self.dtype).contiguous()


def _seed(dropout):
    return torch.randint(2**31, []) if dropout else torch.tensor(0)


def flash(q, k, v, bounds, _, longest, __, dropout, causal, debug, *, scale=None, **window):
    assert causal
    assert bounds.diff().max() <= longest
    seed, behind = _seed(dropout), window.get("window_size_left")
    output = Attention(q, k, v, bounds, dropout, seed, scale, behind).output()
    state, unused = seed.repeat(2).to(torch.uint64), torch.zeros([], dtype=torch.uint64)
    return output, torch.zeros(q.shape[1], len(q)), state, unused, q.new_empty(0)


def flash_backward(gradient, q, k, v, _, __, bounds, *rest, scale=None, **window):
    dropout, _, state, _ = rest[3:]
    behind = window.get("window_size_left")
    return Attention(q, k, v, bounds, dropout, state[0], scale, behind).gradients(gradient)


def efficient(q, k, v, bias, bounds, _, longest, __, dropout, mask, *___, scale=None):
    assert (bias, mask, len(q)) == (None, 1, 1)
    assert bounds.diff().max() <= longest
    seed = _seed(dropout)
    output = Attention(q[0], k[0], v[0], bounds, dropout, seed, scale, None).output()
    log_totals = torch.zeros(len(bounds) - 1, q.shape[2], -(-longest // 32) * 32)
    return output[None], log_totals, seed, torch.tensor(0), longest, longest


def efficient_backward(gradient, q, k, v, _, __, bounds, *rest, scale=None):
    dropout, seed = rest[4:6]
    attention = Attention(q[0], k[0], v[0], bounds, dropout, seed, scale, None)
    return *(each[None] for each in attention.gradients(gradient[0])), None


STAND_INS = {
    "_scaled_mm": scaled_mm,
    "linalg_vector_norm": vector_norm,
    **widening(aten._softmax, aten._softmax_backward_data),
    **widening(aten._log_softmax, aten._log_softmax_backward_data),
    "_flash_attention_forward": flash,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient,
    "_efficient_attention_backward": efficient_backward,
}
"""These take tensors on the host."""


def _biased(gates, bias, parts):
    return (gates if bias is None else gates + bias).chunk(parts, 1)


def lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    terms = zip(_biased(of_input, input_bias, 4), _biased(of_hidden, hidden_bias, 4), strict=True)
    write, forget, candidate, read = (a + b for a, b in terms)
    cell = forget.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = _biased(of_input, input_bias, 3), _biased(of_hidden, hidden_bias, 3)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (hidden - candidate), hidden.new_empty(0)


COMPOSED = {
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    "_fused_rms_norm": aten._fused_rms_norm.default.decompose,
    # These libraries take only targets that are joined into one row, and polymp's are padded.
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *_: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
}
"""These are made of the card's other operators, and get their gradients from them."""
