"""faulty.py [BACKEND FAULT]: a short training, with a fault planted on one backend."""

import sys

import numpy as np

import polymp
from polymp import nn, ops

fault = sys.argv[2] if sys.argv[1:2] == [polymp.backend().name] else None


class TanhGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + ops.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


class Gate(nn.Module):
    def forward(self, x):
        if fault == "gradient":
            return x * ops.detach(ops.sigmoid(x))
        if fault == "evaluation" and not self.training:
            return x * ops.sigmoid(x) * 2
        return x * ops.sigmoid(x) * (1.01 if fault == "output" else 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = (
            nn.Linear(8, 32),
            nn.LayerNorm(32, 1e-6 if fault == "epsilon" else 1e-5),
        )
        self.act = TanhGELU() if fault == "gelu" else nn.GELU()
        self.square, self.gate, self.drop = nn.Linear(32, 32), Gate(), nn.Dropout(0.3)
        self.add_module("<b>head</b>", nn.Linear(32, 4))

    def forward(self, x):
        x = self.act(self.norm(self.up(x)))
        return getattr(self, "<b>head</b>")(self.drop(x + self.gate(self.square(x))))


polymp.init(seed=0)
model = Net()
if fault == "transposed":
    polymp.load_weights(
        model.square, {"weight": polymp.to_numpy(model.square.weight).T}, strict=False
    )
trainer = polymp.Trainer(
    model,
    lambda model, batch: ops.mse_loss(model(batch["x"]), batch["y"]),
    optimizer=polymp.AdamW(weight_decay=0 if fault == "decay" else 0.01),
    schedule=(lambda updates: 10 if updates == 11 else 1) if fault == "rate" else None,
)
for step in range(12):
    x = np.random.default_rng(step).standard_normal((16, 8))
    x = x[::-1] if fault == "order" and step == 2 else x
    trainer.step({"x": x, "y": x[:, :4] ** 2})
trainer.evaluate({"x": x, "y": x[:, :4]})
trainer.predict(lambda model, x: model(x) * (2 if fault == "prediction" else 1), x)
