"""Small models that between them use each of Paddle's operators that has a rule.

Each function gets the model, and a `[batch, 4, height, width]` tensor that has passed a weight.
"""

import math

import paddle
from paddle import nn
from paddle.nn import functional as f
from paddle.vision.ops import DeformConv2D

USES = {}


class Calling(nn.Layer):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.first = function, nn.Conv2D(4, 4, 1)
        for name, layer in layers.items():
            self.add_sublayer(name, layer)

    def forward(self, x):
        return self.function(self, self.first(x))


def use(**layers):
    def add(function):
        def build():
            paddle.seed(0)
            return Calling(function, **{name: make() for name, make in layers.items()})

        USES[function.__name__] = build
        return function

    return add


@use(channel=lambda: nn.PReLU(4), shared=nn.PReLU)
def activations(self, x):
    simple = f.relu6, f.swish, f.mish, f.hardswish, f.gelu, f.elu, f.selu, f.softsign, f.log_sigmoid
    return [
        *(each(x * 3) for each in simple),
        f.hardsigmoid(x, slope=0.2, offset=0.4), f.gelu(x, True), f.celu(x, 0.5), f.softplus(x, 2),
        f.leaky_relu(x, 0.3), f.hardtanh(x, -0.5, 0.7), f.softmax(x, 1), f.log_softmax(x),
        self.channel(x), self.shared(x), f.swiglu(x, x.sin()), x.round(), x.clip(max=0.2),
    ]  # fmt: skip


@use()
def arithmetic(self, x):
    whole, positive = (x.detach() * 4).astype("int64"), x.abs() + 0.5
    return [
        1 - x, 2 / positive, positive**x, x**2, paddle.maximum(x, x.cos()), x % 0.7,
        paddle.scale(x, 2.0, 1.0, bias_after_scale=False), whole // 3, whole % 3, whole * 2 + 1,
        paddle.where((x > 0) & ~(x > 1), x, x.exp()), x.masked_fill(x < 0, -2.0), whole.clip(0, 2),
        paddle.lerp(x, x.tanh(), 0.3), paddle.add_n([x, x.erf(), positive.rsqrt()]),
    ]  # fmt: skip


@use()
def reductions(self, x):
    doubled = paddle.concat([x, x], 1)  # every extreme is a tie
    return [
        x.sum(1), x.mean([2, 3], keepdim=True), x.mean(), doubled.max(1), doubled.min([1, 2], True),
        doubled.amax(1), x.prod(1), x.logsumexp(-1), x.var(2), x.std(2, unbiased=False),
        (x > 0).any(1), (x > 0).sum(), x.cumsum(3), x.argmax(1), f.normalize(x),
        x.norm("fro", [2, 3]),
        *x.topk(2, 1),
    ]  # fmt: skip


@use()
def views(self, x):
    batch, channels, height, width = x.shape
    return [
        x.reshape([0, -1]), x.reshape([batch, channels * height, width]), x.flatten(2),
        x.transpose([1, 0, 3, 2]), x.unsqueeze([0, 2]).squeeze(0), x.tile([2, 1]), x.flip(2),
        x[:, :1].expand([-1, 3, -1, -1]), x[:1].expand_as(x), x.roll([1, -2], [2, 3]), x.tril(1),
        *x.split([1, -1], 1), *x.chunk(2, 1), *x.unbind(1), paddle.stack([x, -x], 2),
        x.repeat_interleave(2, 1), f.pixel_shuffle(x, 2), f.channel_shuffle(x, 2),
    ]  # fmt: skip


@use()
def indexing(self, x):
    places, order = paddle.to_tensor([3, 0, 3]), x.argmin(1, keepdim=True)
    return [
        x[:, -1], x[0, 1:3, :, ::2], x[..., ::-1], x[:, :, 4:0:-2], x[:, :, : x.shape[2] // 2],
        x[:, places], x.gather(places, 1), x.index_select(places, 2), x[:, places, places],
        x.take_along_axis(order, 1), f.one_hot(order, 4), x[:, None, 1],
    ]  # fmt: skip


@use()
def writing(self, x):
    y = x * 2
    y[:, 0] = 1.5
    y[:, 1:3, 1:] = x[:, :2, :-1].sin()
    y[:, :, -1] = x[:, :, 0]
    y.add_(x)
    y.scale_(0.5)
    return y


@use()
def scattering(self, x):
    rows, places = x.transpose([1, 0, 2, 3]), paddle.to_tensor([2, 0])
    masked = x * 1
    masked[x > 0.5] = 0.0
    return [
        paddle.scatter(rows, places, rows[:2].sin()), masked,
        paddle.scatter(rows, paddle.to_tensor([1, 1]), rows[:2], overwrite=False),
        x.put_along_axis(x.argmax(1, keepdim=True), x[:, :1].cos(), 1, "add"),
        x.index_add(places, 1, x[:, :2]), x.sort(1), x.masked_select(x > 0).sum(), x[x > 0].mean(),
        f.unfold(x, [2, 3], [1, 2], [1, 0], [2, 1]),
        f.pixel_unshuffle(f.adaptive_avg_pool2d(x, 4), 2),
    ]  # fmt: skip


@use()
def making(self, x):
    height, width = paddle.shape(x)[2], x.shape[3]
    rows, columns = paddle.meshgrid(paddle.arange(height), paddle.arange(1, 2 * width + 1, 2))
    return [
        x + (rows + columns).astype("float32"), x * paddle.linspace(0, 1, width) * width**-0.5,
        x + paddle.ones_like(x) + paddle.full([height, 1], 0.5), x @ paddle.eye(width),
        x * paddle.to_tensor([float(n) for n in range(40)])[:width], x / math.prod(x.shape[2:]),
        f.sequence_mask(x.argmax(1), 4),
        x * paddle.stack([height, height + 1]).sum().astype("float32"),
    ]  # fmt: skip


@use()
def padding(self, x):
    extra = math.ceil(x.shape[2] / 4) * 4 - x.shape[2]
    return [
        f.pad(x, [1, 0, 2, 1], value=0.5), f.pad(x, [1, 2, 0, 1], "reflect"),
        f.pad(x, [0, 0, 1, 0, 0, 2, 1, 1]), f.pad(x, [0, 0, 0, 0, 0, extra, 0, 1]),
        f.pad(x, [0, 1, 0, extra]), f.pad(x, [1, 1, 0, 0], data_format="NHWC"),
    ]  # fmt: skip


@use(
    same=lambda: nn.Conv2D(4, 2, 4, stride=2, padding="SAME", dilation=2),
    uneven=lambda: nn.Conv2D(4, 4, 3, padding=[0, 1, 2, 1], groups=4),
    last=lambda: nn.Conv2D(4, 2, 3, padding=1, data_format="NHWC"),
    mirrored=lambda: nn.Conv2D(4, 2, 3, padding=1, padding_mode="reflect"),
    up=lambda: nn.Conv2DTranspose(4, 2, 3, stride=2, padding=1, output_padding=1),
    line=lambda: nn.Conv1D(4, 3, 3, padding=2, dilation=2),
    volume=lambda: nn.Conv3D(1, 2, 2, stride=[1, 2, 1]),
)
def convolutions(self, x):
    return [
        self.same(x), self.uneven(x), self.last(x.transpose([0, 2, 3, 1])), self.mirrored(x),
        self.up(x), self.line(x.flatten(2)), self.volume(x.unsqueeze(1)),
    ]  # fmt: skip


@use(
    bent=lambda: DeformConv2D(4, 2, [2, 3], padding=1),
    shifts=lambda: nn.Conv2D(4, 18, [2, 3], padding=1),
)
def sampling(self, x):
    shifts, theta = self.shifts(x), x.flatten(1)[:, :6].reshape([-1, 2, 3])
    grid = f.affine_grid(theta, [x.shape[0], 4, 3, 5], align_corners=False)
    return self.bent(x, shifts[:, :12], f.sigmoid(shifts[:, 12:])), f.grid_sample(x, grid)


@use()
def pooling(self, x):
    return [
        f.max_pool2d(x, 3, 2, 1), f.max_pool2d(x, 2, 2, ceil_mode=True),
        f.max_pool2d(x, 2, 1, "SAME"),
        f.avg_pool2d(x, 3, 2, 1), f.avg_pool2d(x, 3, 2, 1, exclusive=False),
        f.avg_pool2d(x, 2, 2, "SAME"), f.avg_pool2d(x, 2, 2, ceil_mode=True),
        f.adaptive_avg_pool2d(x, [3, 2]), f.adaptive_max_pool2d(x, 2),
        f.avg_pool1d(x.flatten(2), 3),
        f.max_pool3d(x.unsqueeze(1), 2),
    ]  # fmt: skip


@use()
def resizing(self, x):
    size = [x.shape[2] + 3, x.shape[3] * 2]
    return [
        f.interpolate(x, scale_factor=2), f.interpolate(x, size),
        f.interpolate(x, size, mode="bilinear"),
        f.interpolate(x, size, mode="bilinear", align_corners=True),
        f.interpolate(x, size, mode="bilinear", align_mode=1),
        f.interpolate(x, [1, 1], mode="bilinear"),
        f.interpolate(x, scale_factor=1.5, mode="bilinear"),
        f.interpolate(x, [5, 9], mode="bicubic"),
        f.interpolate(x.flatten(2), [7], mode="linear", data_format="NCW"),
    ]  # fmt: skip


@use(
    batch=lambda: nn.BatchNorm2D(4, momentum=0.7),
    frozen=lambda: nn.BatchNorm2D(4, use_global_stats=True),
    old=lambda: nn.BatchNorm(4, act="relu"),
    pooled=lambda: nn.BatchNorm1D(4),
    last=lambda: nn.BatchNorm2D(4, data_format="NHWC"),
    instance=lambda: nn.InstanceNorm2D(4),
    group=lambda: nn.GroupNorm(2, 4),
    layer=lambda: nn.LayerNorm([2, 2]),
)
def norms(self, x):
    last = x.transpose([0, 2, 3, 1])
    return [
        self.batch(x), self.frozen(x), self.old(x), self.pooled(x[:, :, 0, 0]), self.last(last),
        self.instance(x), self.group(x), self.layer(last.reshape([-1, 2, 2])),
        last * self.layer.weight,
    ]  # fmt: skip


@use(
    linear=lambda: nn.Linear(4, 4),
    table=lambda: nn.Embedding(4, 3, padding_idx=1),
    attention=lambda: nn.MultiHeadAttention(4, 2, dropout=0.3),
)
def products(self, x):
    rows = x.flatten(2).transpose([0, 2, 1])
    heads = rows.reshape([0, 0, 2, 2])
    return [
        self.linear(rows), rows @ self.linear.weight * self.linear.weight[1], self.attention(rows),
        paddle.matmul(rows, rows, transpose_y=True),
        paddle.einsum("bnc,bmc->bnm", rows, rows.sin()),
        self.table(x.argmax(1)), paddle.bmm(x.flatten(2), rows),
        f.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
    ]  # fmt: skip


@use(
    lstm=lambda: nn.LSTM(4, 3, num_layers=2, direction="bidirect", dropout=0.2),
    gru=lambda: nn.GRU(4, 3, direction="bidirect"),
    simple=lambda: nn.SimpleRNN(4, 3, activation="relu"),
)
def recurrent(self, x):
    rows = x.mean(2).transpose([0, 2, 1])
    return (
        self.lstm(rows),
        self.gru(rows, sequence_length=x[:, :, 0, 0].argmax(1) + 1),
        self.simple(rows),
    )


@use()
def dropping(self, x):
    noisy = x + paddle.randn(x.shape) + paddle.rand([x.shape[0], 1, 1, 1]) if self.training else x
    return [
        f.dropout(noisy, 0.3, training=self.training), f.dropout2d(x, 0.5, training=self.training),
        f.dropout(x, 0.2, training=self.training, mode="downscale_in_infer"),
    ]  # fmt: skip


@use()
def losses(self, x):
    rows, labels = x.transpose([0, 2, 3, 1]).reshape([-1, 4]), x.sin().argmin(1).flatten()
    some, target = paddle.where(labels == 2, -100, labels), f.sigmoid(x.detach().cos())
    return [
        f.cross_entropy(rows, some), f.cross_entropy(rows, labels, ignore_index=1),
        f.cross_entropy(rows, labels, label_smoothing=0.1), f.mse_loss(x, target),
        f.cross_entropy(rows, f.softmax(rows.detach() * 2), soft_label=True),
        f.binary_cross_entropy(f.sigmoid(x), target), f.binary_cross_entropy_with_logits(x, target),
        f.smooth_l1_loss(x, target, delta=0.5), f.l1_loss(x, target),
    ]  # fmt: skip


@use(teacher=lambda: nn.Conv2D(4, 4, 1))
def stopping_gradients(self, x):
    with paddle.no_grad():
        taught = self.teacher(x).sin()
    later = x.cos()
    early = later * x
    later.stop_gradient = True
    return x * taught, early + later * x, x * x.detach(), x * x.mean().item()
