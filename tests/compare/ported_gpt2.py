"""ported_gpt2.py FOLDER IDS [RUN]: prints a ported language model's loss on the token ids.

With RUN, it trains on them under ZeRO 3, prints every loss, and saves a checkpoint there.
"""

import json
import sys

import numpy as np

import polymp
from polymp.porting.loading import load_model

folder, ids, *run = sys.argv[1:]
mesh, model, batch = polymp.init(), load_model(folder), np.array([json.loads(ids)])


def loss_fn(model, ids):
    return model(input_ids=ids, labels=ids).loss


if not run:
    print(json.dumps(float(polymp.to_numpy(loss_fn(model, polymp.tensor(batch))))))
else:
    # The model stays in evaluation mode, so that no dropout keeps it from following PyTorch.
    trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(1e-3), zero=3)
    losses = [trainer.step(batch).loss for _ in range(2)] + [trainer.evaluate(batch).loss]
    trainer.save(run[0])
    if mesh.rank == 0:
        print(json.dumps({"losses": losses, "plan": trainer.plan()}))
