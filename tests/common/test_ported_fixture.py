"""A ported model of format 1 stays readable. tests/porting/varied_model.py is its original."""

from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-1"
SCRIPT = """
    import sys

    import numpy as np

    import polymp

    model = polymp.load_model(sys.argv[1], check=True)
    assert model.head.weight is model.embedding.weight and model.same_shift is model.shift
    assert [block.training for block in model.blocks] == [True, False, True]

    model.eval()
    ids = np.arange(14).reshape(2, 7)
    loss = model(polymp.tensor(ids), labels=polymp.tensor(ids)).loss
    loss.backward()
    gradient = np.linalg.norm(polymp.to_numpy(model.embedding.weight.grad))
    # What the original gave on PyTorch.
    found = polymp.to_numpy(loss).item(), gradient
    np.testing.assert_allclose(found, [1.8905450, 0.5503061], rtol=1e-5)

    model = polymp.load_model(sys.argv[1])
    model.train()
    trainer = polymp.Trainer(
        model, lambda model, ids: model(ids, labels=ids).loss, optimizer=polymp.SGD(0.0)
    )
    assert len({trainer.step(ids).loss for _ in range(3)}) == 3, "each step draws anew"
    assert trainer.plan()["engine"] == ("graph" if polymp.backend().name == "oneflow" else "eager")
    assert polymp.to_numpy(trainer.state_dict()["parts.norm.num_batches_tracked"]) == 1 + 3
    assert not polymp.backend().autograd.requires_grad(model.positions.weight)
"""
LORA_SCRIPT = """
    import sys

    import numpy as np

    import polymp

    def loss_of(model, ids):
        return model(ids, labels=ids).loss

    model, ids = polymp.load_model(sys.argv[1]).eval(), polymp.tensor(np.arange(14).reshape(2, 7))
    trainer = polymp.Trainer(polymp.add_lora(model, 2), loss_of, optimizer=polymp.AdamW(0.05))
    first, *_, last = (trainer.step(ids).loss for _ in range(3))
    assert abs(first - 1.8905450) < 1e-5 and last < first - 0.3
    merged = polymp.to_numpy(loss_of(polymp.merge_lora(trainer.whole_model()), ids))
    assert abs(merged - trainer.step(ids).loss) < 1e-5
"""


def test_the_first_format_computes_what_its_original_did(run, script):
    run(script(SCRIPT), FIXTURE)


def test_a_port_learns_through_lora_and_merges(run, script):
    run(script(LORA_SCRIPT), FIXTURE)
