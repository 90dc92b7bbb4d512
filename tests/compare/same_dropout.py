"""same_dropout.py FOLDER: two models with dropout, in each layout that the ranks allow.

It leaves their losses in the folder. The first run there saves the starting weights and step 10,
from which later runs on one rank also resume, with another seed.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

import polymp
from polymp import models, ops

FOLDER, STEPS = Path(sys.argv[1]), 20
native = importlib.import_module(polymp.backend().spec.framework).nn
LAYOUTS = {
    1: {"one rank": ({}, {})},
    2: {
        "data": ({}, {"zero": 2, "micro_batch_size": 2}),
        "tensor": ({"tp": 2}, {}),
        "pipeline": ({"pp": 2}, {"micro_batch_size": 4, "recompute": True}),
    },
}


def llama(mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = models.LlamaConfig(64, num_hidden_layers=2, attention_dropout=0.3, **sizes)
    return models.Llama(config), models.next_token_loss


def convnet(mesh):
    def layer(name, *arguments):
        return (getattr(native, name, None) or getattr(native, name[:-1] + "D"))(*arguments)

    def block(inputs):
        return native.Sequential(
            layer("Conv2d", inputs, 8, 3), native.GELU(), layer("Dropout2d", 0.2)
        )

    model = native.Sequential(
        block(3), block(8), native.Dropout(0.1), native.Flatten(),
        native.Linear(128, 32), native.GELU(), native.Dropout(0.3), native.Linear(32, 4),
    )  # fmt: skip
    if not (start := FOLDER / "start.safetensors").exists():
        polymp.save_weights(model, start)
    polymp.load_weights(model, start)
    if mesh.tp_size > 1:
        polymp.parallelize(model, {"4": "column", "7": "row"})
    return model, lambda model, batch: ops.cross_entropy(model(batch["x"]), batch["y"])


def batch_of(build, step, mesh):
    random = np.random.default_rng(step)
    ids, x = random.integers(0, 64, (8, 17)), random.standard_normal((8, 3, 8, 8))
    whole = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    whole = whole if build is llama else {"x": x, "y": ids[:, 0] % 4}
    return {key: np.split(rows, mesh.dp_size)[mesh.dp_rank] for key, rows in whole.items()}


def losses(build, layout, options, resumes=False):
    mesh = polymp.init(seed=1 if resumes else 0, **layout)
    trainer = polymp.Trainer(*build(mesh), **{"same_dropout": True, **options})
    saved, found = FOLDER / build.__name__, []
    if resumes:
        trainer.load(saved)
    for step in range(trainer.steps, STEPS):
        found.append(trainer.step(batch_of(build, step, mesh)).loss)
        if trainer.steps == STEPS // 2 and not saved.exists():
            trainer.save(saved)
    if polymp.backend().name == "oneflow":
        assert trainer.plan()["engine"] == options.get("engine", "graph")
    return found


results, ranks = {}, polymp.init().world_size
for build in llama, convnet:
    own = results[build.__name__] = {}
    for name, (layout, options) in LAYOUTS[ranks].items():
        own[name] = losses(build, layout, options)
    if ranks == 1:
        own["resumed"] = losses(build, {}, {"engine": "eager"}, resumes=True)
        own["other masks"] = losses(build, {}, {"engine": "eager", "same_dropout": False})
if polymp.current_mesh().rank == 0:
    (FOLDER / f"{polymp.backend().name}-{ranks}.json").write_text(json.dumps(results))
