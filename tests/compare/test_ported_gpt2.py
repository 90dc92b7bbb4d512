"""distilgpt2, from the hub through `polymp port` and training, and back into transformers."""

import json
from pathlib import Path

import pytest

MODEL, SCRIPT = "distilbert/distilgpt2", Path(__file__).with_name("ported_gpt2.py")
TEXT = (
    "The quick brown fox jumps over the lazy dog. "
    "It was the best of times, it was the worst of times."
)
LOSS = 3.960738  # in transformers 5.27.1 on torch 2.13.0
PLAIN_TRAINING = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
ids = tokenizer(sys.argv[2], return_tensors="pt").input_ids
model, losses = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), []
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for _ in range(3):
    optimizer.zero_grad()
    losses.append(model(ids, labels=ids).loss)
    losses[-1].backward()
    optimizer.step()
print(json.dumps([ids[0].tolist(), [loss.item() for loss in losses]]))
"""
LOSS_IN_TRANSFORMERS = """
import json, sys, torch, transformers
transformers.AutoConfig.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[3])
ids = torch.tensor([json.loads(sys.argv[2])])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[3])
print(model(ids, labels=ids).loss.item())
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(run_on, tmp_path_factory):
    path = tmp_path_factory.mktemp("port") / "distilgpt2"
    run_on("torch", "-m", "polymp", "port", MODEL, path)
    return path


@pytest.fixture(scope="module")
def plain(run_on):
    """The text's token ids, and its loss in transformers before and after each of two steps."""
    return json.loads(run_on("torch", "-c", PLAIN_TRAINING, MODEL, TEXT).stdout)


def test_the_port_has_the_originals_loss(run_on, folder, plain, backend):
    assert f"On {backend}," in run_on(backend, "-m", "polymp", "port", "--check", folder).stdout
    loss = json.loads(run_on(backend, SCRIPT, folder, plain[0]).stdout)
    print(f"difference in loss: {abs(loss - LOSS):.1e}")
    assert loss == pytest.approx(LOSS, abs=1e-4)


@pytest.mark.parametrize(("backend", "engine"), [("paddle", "eager"), ("oneflow", "graph")])
def test_it_trains_under_zero_3_and_transformers_loads_the_result(
    run_on, folder, plain, tmp_path, backend, engine
):
    (ids, expected), launch = plain, ("-m", "polymp", "launch", "--nproc", 2)
    printed = run_on(backend, *launch, SCRIPT, folder, ids, tmp_path / "run").stdout
    losses, plan = json.loads(printed.splitlines()[-1]).values()
    assert (plan["engine"], plan["dp"], plan["zero"]) == (engine, 2, 3)
    run_on(backend, "-m", "polymp", "convert", tmp_path / "run", tmp_path / "hf/model.safetensors")
    back = float(run_on("torch", "-c", LOSS_IN_TRANSFORMERS, MODEL, ids, tmp_path / "hf").stdout)
    print(f"losses: {losses}; in transformers: {expected}; of the result there: {back}")
    assert expected[0] - expected[-1] > 0.1
    assert losses == pytest.approx(expected, abs=2e-4)
    assert back == pytest.approx(losses[-1], abs=2e-4)
