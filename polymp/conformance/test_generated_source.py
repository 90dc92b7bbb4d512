"""A program's generated source against its interpreter: the same layers, outputs and gradients."""

import random

import numpy as np
import pytest

import polymp
from polymp import ops, tensor
from polymp.conformance.samples import assert_equal, grad, normal
from polymp.native import walking
from polymp.porting.building import build, fill
from polymp.porting.checking import check_program
from polymp.porting.program import (
    Alias,
    Body,
    ByMode,
    Formula,
    Forward,
    Group,
    Input,
    Layer,
    LayerClass,
    Name,
    Program,
    Signature,
    Size,
    Step,
    Stored,
    TensorInfo,
)
from polymp.porting.source import source_of
from polymp.support.tree import tree_leaves

X, Y = Name("x"), Name("y")
ROWS = Input("float32", (None, 2))
ONE_INPUT = Signature({"x": X}, 1, {"x": ROWS})
SQUARE = TensorInfo("parameter", "float32", (2, 2))
LINEAR = Layer("Linear", (("in_features", 2), ("out_features", 2), ("bias", False)))
DROPOUT = Layer("Dropout", (("p", 0.5),))


def forward(inputs, *steps, result=None):
    body = Body(steps, result or Name(steps[-1].target))
    return Forward(tuple(inputs.split()), body, body)


def layer_call(target, path, *args, variant=0):
    return Step(target, path, args, (), variant)


def both(program):
    """Return the program's source, and the model as that and the interpreter make it."""
    check_program(program)
    source, scope = source_of(program), {}
    exec(source, scope)

    def read(name):
        return normal(*program.tensors[name].shape, seed=len(name))

    model_class = scope[source.rpartition("model_class=")[2].strip().removesuffix(")")]
    return source, fill(model_class(), program, read), build(program, read)


def described(model):
    slots, autograd = walking.slots(model), polymp.backend().autograd
    first = {id(slot.tensor): slot.name for slot in reversed(slots)}
    return [(name, layer.training) for name, layer in walking.walk(model)], {
        slot.name: (first[id(slot.tensor)], slot.persistent, autograd.requires_grad(slot.tensor))
        for slot in slots
    }


def assert_alike(generated, interpreted, **inputs):
    assert described(generated) == described(interpreted)
    for training in True, False:
        found = []
        for model in generated, interpreted:
            model.train() if training else model.eval()
            polymp.backend().runtime.seed(1)
            result = model(**{key: tensor(values) for key, values in inputs.items()})
            leaves = tree_leaves(result)
            sum(map(ops.sum, leaves)).backward()
            gradients = [grad(each) for each in model.parameters()]
            found.append((list(result) if isinstance(result, dict) else None, leaves, gradients))
        (keys, leaves, gradients), expected = found
        assert keys == expected[0]
        for value, wanted in zip([*leaves, *gradients], [*expected[1], *expected[2]], strict=True):
            assert (value is None) == (wanted is None)
            if wanted is not None:
                np.testing.assert_allclose(
                    polymp.to_numpy(value), polymp.to_numpy(wanted), 1e-5, 1e-5
                )


def stack_of_blocks():
    """Three blocks that differ in a number, a tied and a frozen weight, and an optional input."""
    steps = [layer_call("h0", "blocks.0", X)]
    steps += [layer_call(f"h{n}", f"blocks.{n}", Name(f"h{n - 1}")) for n in (1, 2)]
    steps += [layer_call("out", "head", Name("h2")), Step("error", "mse_loss", (Name("out"), Y))]
    result = Group("dict", (Name("error"), Name("out")), ("loss", "logits"))
    classes = [
        LayerClass("Model", (forward("x y", *steps, result=result),)),
        LayerClass("ModuleList", container="list"),
    ]
    layers, tensors = {"": Layer(0, training=True), "blocks": Layer(1)}, {}
    for n, factor in enumerate((0.5, 2.0, 3.0)):
        body = (
            layer_call("a", "linear", X),
            Step("b", "dropout", (Name("a"), 0.25, ByMode(True, False))),
            Step("c", "*", (Name("b"), factor)),
            Step("d", "+", (Name("c"), Stored("offset"))),
        )
        classes.append(LayerClass("Block", (forward("x", *body),)))
        layers |= {f"blocks.{n}": Layer(2 + n), f"blocks.{n}.linear": LINEAR}
        tensors[f"blocks.{n}.offset"] = TensorInfo("constant", "float32", (2,))
        tensors[f"blocks.{n}.linear.weight"] = (
            TensorInfo("frozen", "float32", (2, 2)) if n else SQUARE
        )
    layers["head"], tensors["head.weight"] = LINEAR, Alias("blocks.0.linear.weight")
    inputs = {"x": ROWS, "y": Input("float32", (None, 2), optional=True)}
    conditions = (Formula("<=", Size("x", 0), 8),)
    signature = Signature({"x": X, "y": Y, "cache": False}, 1, inputs, conditions)
    return Program(tuple(classes), layers, tensors, signature)


def test_porting_source_has_one_class_and_a_loop_for_repeated_blocks():
    source, generated, interpreted = both(stack_of_blocks())
    assert source.count("Block(nn.Module)") == 1
    assert "factor=factor) for factor in [0.5, 2.0, 3.0]]" in source
    assert "for layer in self.blocks:" in source
    assert_alike(generated, interpreted, x=normal(3, 2), y=normal(3, 2, seed=1))
    _, generated, interpreted = both(stack_of_blocks())
    assert_alike(generated, interpreted, x=normal(5, 2))


def test_porting_source_refuses_what_the_capture_excludes():
    _, model, _ = both(stack_of_blocks())
    with pytest.raises(polymp.SetupError, match=r"x.shape\[0\] <= 8"):
        model(ops.ones([9, 2]))
    with pytest.raises(polymp.SetupError, match=r"x.shape\[1\] == 2"):
        model(ops.ones([1, 3]))
    with pytest.raises(polymp.SetupError, match="fixed cache at False"):
        model(ops.ones([1, 2]), cache=True)


def test_porting_refuses_to_fill_a_model_of_other_shapes():
    _, model, _ = both(stack_of_blocks())
    model.blocks[1].linear = polymp.nn.Linear(2, 3, bias=False)
    before = polymp.to_numpy(model.head.weight)
    with pytest.raises(polymp.SetupError, match=r"no tensor 'blocks.1.linear.weight' of shape"):
        fill(model, stack_of_blocks(), lambda name: np.zeros((2, 2)))
    assert_equal(model.head.weight, before)


@pytest.mark.parametrize("key", ["class", "a'); 1/0 #\n", "__hidden", "7", "ops", "\ufb01x"])
def test_porting_source_keeps_any_name_a_name(key):
    """The classes and values have names that the source needs, and one layer has two calls."""
    twice = (
        forward("ops", Step("nn", "*", (Name("ops"), Stored(key)))),
        forward("self range", Step("max", "sub", (Name("self"), Name("range")))),
    )
    steps = (
        layer_call("list", key, X),
        layer_call("load", "again", Name("list"), X, variant=1),
        layer_call("given", f"more.{key}", Name("load")),
    )
    result = Group("dict", (Name("given"), Group("namedtuple", (X,), ("field",))), (key, "self"))
    classes = (
        LayerClass("range", (forward("x", *steps, result=result),)),
        LayerClass("nn", twice),
        LayerClass("ModuleDict", container="dict"),
    )
    layers = {
        "": Layer(0),
        key: Layer(1),
        "again": Alias(key),
        "more": Layer(2),
        f"more.{key}": LINEAR,
    }
    tensors = {
        f"{key}.{key}": TensorInfo("parameter", "float32", (2,)),
        f"more.{key}.weight": SQUARE,
    }
    _, generated, interpreted = both(Program(classes, layers, tensors, ONE_INPUT))
    assert_alike(generated, interpreted, x=normal(3, 2))


def random_body(generator):
    """Steps that read any earlier values, so that inlining and reusing variables can go wrong."""
    steps, names = [layer_call("v_0", "linear", X)], [X, Name("v_0")]
    for number in range(1, generator.randint(3, 14)):
        target, first = f"v_{number}", generator.choice([names[-1], *names[-3:]])
        second = generator.choice([*names, Y])
        choices = [
            [Step(target, generator.choice("+-*"), (first, second))],
            [Step(target, "tanh", (first,))],
            [Step(target, "dropout", (first, ByMode(0.5, 0.25)))],
            [Step(target, "reshape", (first, Group("list", (Size(second.name, 0), -1))))],
            [layer_call(target, "drops.0", first)],
            [
                layer_call("t" + target, "drops.0", first),
                layer_call(target, "drops.1", Name("t" + target)),
            ],
        ]
        steps += generator.choice(choices)
        names.append(Name(target))
    items = (names[1], generator.choice(names), names[-1])
    return Body(tuple(steps), Group("dict", items, ("a", "v", "x")))


def test_porting_source_of_random_programs():
    inputs = {"x": ROWS, "y": Input("float32", (None, 2), optional=True)}
    layers = {
        "": Layer(0),
        "linear": LINEAR,
        "drops": Layer(1),
        "drops.0": DROPOUT,
        "drops.1": DROPOUT,
    }
    for seed in range(40):
        generator = random.Random(seed)
        classes = (
            LayerClass(
                "Model", (Forward(("x", "y"), random_body(generator), random_body(generator)),)
            ),
            LayerClass("ModuleList", container="list"),
        )
        signature = Signature({"x": X, "y": Y}, 2, inputs)
        _, generated, interpreted = both(
            Program(classes, layers, {"linear.weight": SQUARE}, signature)
        )
        given = {"y": normal(4, 2, seed=1)} if seed % 2 else {}
        assert_alike(generated, interpreted, x=normal(4, 2), **given)
