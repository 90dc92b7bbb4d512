"""SmolLM2 on chats, and small models of the other families, against transformers."""

import json
from pathlib import Path

import pytest

BASE, QUESTION = "HuggingFaceTB/SmolLM2-135M", "What is the capital of France?"
WITH_A_TEMPLATE = r"""
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], eos_token="<|im_end|>")
tokenizer.chat_template = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
tokenizer.save_pretrained(sys.argv[2])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""
CHATS = [
    [("user", QUESTION), ("assistant", "Paris."), ("user", "Japan?"), ("assistant", "東京 🗼")],
    [("system", "Answer in code."), ("user", "Add a and b."), ("assistant", "def f(a, b):\n  a+b")],
    [("user", "Hello"), ("assistant", "Hello! How can I help?")],
]  # fmt: skip
IN_TRANSFORMERS = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)

def encode(messages, **options):
    return tokenizer.apply_chat_template(messages, return_tensors="pt", **options)["input_ids"]

total = count = 0
for messages in (json.loads(line)["messages"] for line in open(sys.argv[2])):
    ids = encode(messages)
    labels = torch.full_like(ids, -100)
    for turn in (n for n, message in enumerate(messages) if message["role"] == "assistant"):
        start = encode(messages[:turn], add_generation_prompt=True).shape[1]
        end = encode(messages[: turn + 1]).shape[1] - 1  # the line break after <|im_end|>
        labels[0, start:end] = ids[0, start:end]
    counted = (labels != -100).sum().item()
    total, count = total + model(ids, labels=labels).loss.item() * counted, count + counted
prompt = encode([{"role": "user", "content": sys.argv[3]}], add_generation_prompt=True)
answer = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
print(json.dumps([total / count, count, tokenizer.decode(answer, skip_special_tokens=True)]))
"""


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    records = [{"messages": [{"role": r, "content": text} for r, text in chat]} for chat in CHATS]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module", params=["base", pytest.param("tuned", marks=pytest.mark.slow)])
def model(request, run_on, tmp_path_factory):
    if request.param == "tuned":
        return f"{BASE}-Instruct"
    folder = tmp_path_factory.mktemp("model")
    run_on("torch", "-c", WITH_A_TEMPLATE, BASE, folder)
    return folder


@pytest.fixture(scope="module")
def expected(run_on, model, chats):
    return json.loads(run_on("torch", "-c", IN_TRANSFORMERS, model, chats, QUESTION).stdout)


@pytest.mark.slow_on("oneflow")
def test_the_loss_on_chats_and_the_greedy_answer(run_on, backend, model, chats, expected):
    loss, tokens, answer = expected
    done = run_on(backend, "-m", "polymp", "eval", "--model", model, "--data", chats, "--json")
    result = json.loads(done.stdout)
    print(f"difference in loss: {abs(result['loss'] - loss):.1e}")
    assert result == {"loss": pytest.approx(loss, abs=5e-5), "tokens": tokens}
    flags = "--model", model, "--prompt", QUESTION, "--max-tokens", 12
    done = run_on(backend, "-m", "polymp", "generate", *flags)
    assert done.stdout == answer + "\n"


@pytest.mark.slow
def test_other_families_train_at_tp_2_and_return_to_transformers(run_on, backend, tmp_path):
    script = Path(__file__).with_name("families.py")
    run_on("torch", script, "make", tmp_path)
    run_on(backend, "-m", "polymp", "launch", "--nproc", 2, script, "train", tmp_path)
    for run in tmp_path.glob("*.run"):
        run_on(backend, "-m", "polymp", "convert", run, run.with_suffix(".tuned"), "--to", "hf")
    print(run_on("torch", script, "check", tmp_path).stdout)
