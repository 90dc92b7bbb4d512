"""Layers that are written once, for every framework."""

from polymp import nn, ops


class GeM(nn.Module):
    """Generalised mean pooling over `[batch, channels, height, width]`, with a learnt power."""

    def __init__(self, power=3.0):
        super().__init__()
        self.power = nn.Parameter(ops.full([1], power))

    def forward(self, x):
        mean = ops.mean(ops.pow(ops.clamp(x, min=1e-6), self.power), [2, 3])
        return ops.pow(mean, 1 / self.power)


class DropPath(nn.Module):
    """Drops whole rows of a residual branch."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        keep = ops.ones([x.shape[0], *[1] * (x.ndim - 1)])
        return x * ops.dropout(keep, self.rate, self.training)


class Block(nn.Module):
    """A transformer block with dropout on its attention weights and stochastic depth."""

    def __init__(self, width, heads, dropout=0.1):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.Attention(width, heads, dropout=dropout)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop_path = DropPath(dropout)

    def forward(self, x):
        x = x + self.drop_path(self.attention(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x)))
