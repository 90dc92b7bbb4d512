"""A ported language model as the `--model` of the commands, and back in transformers."""

import json

import pytest
from chat_model import CHATS, write_chat_model, write_lines

MAKING = """
import sys, torch, transformers
torch.manual_seed(0)
sizes = dict(vocab_size=320, n_positions=64, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=1)
transformers.GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
"""
IN_TRANSFORMERS = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
load = transformers.AutoModelForCausalLM.from_pretrained
model, outcome = load(sys.argv[1], output_loading_info=True)
assert not any(outcome.values()), outcome
text, prompt = (tokenizer(each, return_tensors="pt").input_ids for each in sys.argv[2:])
answer = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
loss = model(text, labels=text).loss.item()
print(json.dumps([loss, tokenizer.decode(answer, skip_special_tokens=True)]))
"""
TEXT, PROMPT = "It is blue, and snow is white. What colour is coal?", "What colour"

pytestmark = pytest.mark.slow


def check_round_trip(run_on, source, folder, *flags):
    """Port on PyTorch, fine-tune on Paddle, and export."""

    def polymp(backend, *arguments):
        return run_on(backend, "-m", "polymp", *arguments).stdout

    def loss_of(backend, model):
        return json.loads(polymp(backend, "eval", "--model", model, "--text", TEXT, "--json"))[
            "loss"
        ]

    port, run = folder / "port", folder / "run"
    polymp("torch", "port", source, port)
    polymp("paddle", "train", "--model", port, "--out", run, "--steps", 3, "--batch", 2, *flags)
    before = loss_of("oneflow", port)
    if "--lora" not in flags:
        port.rename(folder / "moved")  # a run is complete in itself
    polymp("torch", "train", "--resume", run, "--steps", 4)
    polymp("paddle", "convert", run, folder / "hf", "--to", "hf")
    loss, answer = json.loads(
        run_on("torch", "-c", IN_TRANSFORMERS, folder / "hf", TEXT, PROMPT).stdout
    )
    found = loss_of("paddle", run)
    print(f"loss: {before} before, {found} after, and {loss} in transformers: {answer!r}")
    assert found == pytest.approx(loss, abs=1e-4)
    assert abs(before - loss) > 1e-2
    generating = "generate", "--model", run, "--prompt", PROMPT, "--raw", "--max-tokens", 8
    # By lines, since a random model may write "\r", which a text pipe reads as "\n".
    assert polymp("paddle", *generating).splitlines() == f"{answer}\n".splitlines()


@pytest.mark.parametrize("flags", ["--lr 0.01", "--lr 0.1 --lora 8 --nproc 2 --zero 3"])
def test_a_small_gpt2_learns_chats(run_on, tmp_path, flags):
    run_on("torch", "-c", MAKING, write_chat_model(tmp_path / "gpt2"))
    chats = write_lines(tmp_path / "chats.jsonl", CHATS)
    check_round_trip(run_on, tmp_path / "gpt2", tmp_path, "--data", chats, *flags.split())


def test_distilgpt2_learns_a_text(run_on, text, tmp_path):
    check_round_trip(run_on, "distilbert/distilgpt2", tmp_path, "--data", text, "--lr", 1e-4)
