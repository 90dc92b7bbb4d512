"""`ops.attention` stays on PyTorch's fused operator, and means what the plain formula means."""

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import polymp
from polymp import ops

FLASH = "_scaled_dot_product_flash_attention_for_cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            self.arguments.append(args)
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def seeded():
    polymp.init(seed=0)


def inputs(dtype=torch.float32, keys=6, device="cpu"):
    shapes = (2, 4, 5, 8), (2, 2, keys, 8), (2, 2, keys, 8)
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def allowed(keys=6):
    """Query 2 may attend to nothing, and query 0 only to its future."""
    mask = torch.rand(2, 1, 5, keys) < 0.7
    mask[:, :, 2], mask[:, :, 0, 0], mask[:, :, 0, 1] = False, False, True
    return mask


def formula(query, key, value, mask=None, causal=False, dropout=0.0):
    key, value = (each.float().repeat_interleave(2, 1) for each in (key, value))
    scores = query.float() @ key.mT / 8**0.5
    bias = torch.zeros_like(scores)
    if mask is not None and mask.dtype == torch.bool:
        bias = bias.masked_fill(~mask, -torch.inf)
    elif mask is not None:
        bias = (bias + mask).masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
    if causal:
        bias = bias + torch.full(scores.shape[2:], -torch.inf).triu(1)
    attends = (bias > -1e30).any(-1, keepdim=True)
    weights = (scores + torch.where(attends, bias, 0)).softmax(-1) * attends
    return functional.dropout(weights, dropout) @ value


def assert_alike(result, expected, leaves):
    tolerance, direction = TOLERANCES[result.dtype], torch.randn_like(expected)
    ours, theirs = (
        [each.float(), *torch.autograd.grad((each * direction).sum(), leaves)]
        for each in (result, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["boolean", "-inf", "finfo.min"])
@pytest.mark.parametrize(
    ("dtype", "keys"), [*((dtype, 6) for dtype in TOLERANCES), (torch.bfloat16, 520)], ids=str
)
def test_a_mask_runs_on_the_flash_kernel(dtype, keys, form, causal):
    leaves, mask = inputs(dtype, keys), allowed(keys)
    if form != "boolean":
        low = -torch.inf if form == "-inf" else torch.finfo(dtype).min
        mask = torch.where(mask, torch.randn(mask.shape), low).to(dtype)
    with Operators() as ran:
        result = ops.attention(*leaves, mask, causal=causal)
        assert_alike(result, formula(*leaves, mask, causal), leaves)
    assert result.dtype == dtype
    assert {FLASH, f"{FLASH}_backward"} <= ran.names


@pytest.mark.parametrize("shape", [(6,), (5, 1), (5, 6), (4, 5, 6), (2, 1, 1, 6)], ids=str)
def test_a_mask_of_any_broadcast_shape_runs_on_the_flash_kernel(shape):
    leaves, mask = inputs(), torch.rand(shape) < 0.6
    with Operators() as ran:
        result = ops.attention(*leaves, mask)
    assert FLASH in ran.names
    assert_alike(result, formula(*leaves, mask), leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_row_of_minus_1e9_averages_the_values(dtype):
    leaves, mask = inputs(dtype), torch.where(allowed(), 0.0, -1e9)
    assert_alike(ops.attention(*leaves, mask), formula(*leaves, mask), leaves[2:])


def test_a_mask_gets_its_gradient():
    leaves, bias = inputs(), torch.randn(4, 5, 6, requires_grad=True)
    with AttentionCalls() as calls:
        result = ops.attention(*leaves, bias, causal=True)
    assert len(calls.arguments) == 1
    assert_alike(result, formula(*leaves, bias, True), [*leaves, bias])


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_drops_attention_weights(rate, masked):
    leaves, mask = inputs(), allowed() if masked else None
    with torch.random.fork_rng([]), AttentionCalls() as calls:
        result = ops.attention(*leaves, mask, causal=True, dropout=rate)
    assert [args[4] for args in calls.arguments] == [rate] * (rate < 1)
    assert_alike(result, formula(*leaves, mask, True, rate), leaves)


def test_dropout_is_off_while_the_mesh_says_so(monkeypatch):
    monkeypatch.setattr(polymp.current_mesh().random, "drops", False)
    leaves = inputs()
    assert_alike(ops.attention(*leaves, dropout=0.5), formula(*leaves), leaves)
    with pytest.raises(polymp.SetupError, match=r"1\.5"):
        ops.attention(*leaves, dropout=1.5)


def test_it_compiles_into_one_graph():
    @torch.compiler.allow_in_graph  # Dynamo cannot read the precision in force, a context variable
    def attend(*arguments):
        return ops.attention(*arguments, causal=True, dropout=0.3)

    compiled = torch.compile(lambda *each: attend(*each), fullgraph=True, backend="aot_eager")
    leaves, mask = inputs(), allowed()
    with torch.random.fork_rng([]):
        result = compiled(*leaves, mask)
    assert_alike(result, formula(*leaves, mask, True, 0.3), leaves)


def test_a_masked_attention_has_a_second_derivative():
    torch.manual_seed(0)
    x, mask = torch.randn(2, 2, 4, 8, requires_grad=True), torch.ones(4, 4).tril().bool()

    def penalty_gradient(attend):
        (first,) = torch.autograd.grad(attend(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    def by_hand(x):
        return (x @ x.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1) @ x

    actual = penalty_gradient(lambda x: ops.attention(x, x, x, mask))
    torch.testing.assert_close(actual, penalty_gradient(by_hand), rtol=1e-4, atol=1e-4)
