"""Fine-tunes a transformers model as a classifier, with PyTorch's own optimizer and scheduler.

pip install transformers
POLYMP_BACKEND=torch polymp launch --nproc 2 examples/classifier/finetune.py FOLDER
"""

import importlib
import inspect
import random
import sys

import torch
import transformers

import polymp

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH_SIZE, HELD_OUT = 20, 16, 48
# A task that needs no download: tell the topic from the first line of a function's docstring.
TOPICS = {
    "numbers": ["math", "cmath", "statistics"],
    "files": ["shutil", "os.path", "tempfile", "glob", "filecmp", "fileinput"],
    "networks": ["socket", "urllib.parse", "ipaddress", "ssl"],
}


def labelled_sentences():
    labels = {}
    for label, modules in enumerate(TOPICS.values()):
        for module in map(importlib.import_module, modules):
            for _, function in inspect.getmembers(module, inspect.isroutine):
                if docstring := inspect.getdoc(function):
                    labels.setdefault(docstring.splitlines()[0], label)
    return sorted(labels.items())


def own_share(examples):
    """This rank's part of a batch, as the model takes it."""
    sentences, labels = zip(*examples[mesh.dp_rank :: mesh.dp_size], strict=True)
    encoded = tokenizer(list(sentences), padding=True, return_tensors="pt")
    return {**encoded, "labels": torch.tensor(labels)}


mesh = polymp.init(seed=0)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSequenceClassification.from_pretrained(
    MODEL, id2label=dict(enumerate(TOPICS))
)
model.train()  # from_pretrained gives it in evaluation mode

groups = [
    {"params": model.bert.parameters(), "lr": 1e-4},
    {"params": model.classifier.parameters(), "lr": 1e-2},
]
optimizer = torch.optim.AdamW(groups)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
trainer = polymp.Trainer(
    model, lambda model, batch: model(**batch).loss, optimizer=optimizer, max_grad_norm=1.0, zero=3
)

examples, order = labelled_sentences(), random.Random(0)  # the same order on every rank
order.shuffle(examples)
held_out, training = examples[:HELD_OUT], examples[HELD_OUT:]
for step in range(1, STEPS + 1):
    result = trainer.step(own_share(order.sample(training, BATCH_SIZE)))
    scheduler.step()
    if mesh.rank == 0 and step % 5 == 0:
        print(f"step {step}: loss {result.loss:.3f}")

batch = own_share(held_out)
logits = trainer.predict(lambda model, batch: model(**batch).logits, batch)
right = mesh.dp_group.all_reduce((logits.argmax(-1) == batch["labels"].to(logits.device)).sum())

whole = trainer.whole_model()  # under ZeRO 3, `model` itself holds only this rank's shards
if mesh.rank == 0:
    print(f"held-out accuracy: {right.item() / HELD_OUT:.2f}")
    whole.save_pretrained(sys.argv[1])
    tokenizer.save_pretrained(sys.argv[1])
