"""What a Paddle model and its port on another backend are compared by."""

from polymp import ops
from polymp.porting.capture.observing import observe
from polymp.porting.saving import tracer_class
from polymp.support.tree import tree_leaves

STEPS, RATE, MOMENTUM, DECAY = 5, 1e-4, 0.9, 0.05


def observed(model, inputs):
    """Outputs, statistics and gradients in both modes, with the same random numbers everywhere.

    They are in float64, since deep batch norms magnify float32's rounding up to several percent.
    """
    tracer, found = tracer_class()(model, inputs, {}), {}
    for training in (False, True):
        seen = observe(tracer, model, tracer.example.inputs, training, "gradients", in_float64=True)
        outputs = dict(enumerate(seen.outputs.values()))
        for kind, arrays in ("value", outputs | seen.buffers), ("gradient", seen.gradients):
            found |= {f"{kind} {training} {name}": x for name, x in arrays.items()}
    return found


def objective(result):
    return ops.mean(ops.square(ops.sin(tree_leaves(result)[0]) - 0.5))
