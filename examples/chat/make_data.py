"""Writes train.jsonl and val.jsonl: made-up requests for reminders, answered in JSON.

The two files share no task, so the validation loss shows whether a model has learnt the pattern.
"""

import json
import random
from pathlib import Path

TRAINING_TASKS = [
    "water the plants", "pay the rent", "call the dentist", "renew my passport", "buy bread",
    "back up the laptop", "walk the dog", "send the invoice", "book a table", "clean the oven",
    "return the books", "take out the bins", "check the tyres", "order new lenses",
]  # fmt: skip
VALIDATION_TASKS = ["feed the cat", "post the parcel", "charge the camera", "cancel the gym"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
REQUESTS = [
    "Remind me to {task} on {day} at {hour}.",
    "On {day} at {hour} I have to {task}.",
    "Don't let me forget to {task}, {day} at {hour}.",
]


def write(path, tasks, count):
    draw, lines = random.Random(0), []
    for _ in range(count):
        fields = {"task": draw.choice(tasks), "day": draw.choice(DAYS), "hour": draw.randint(1, 12)}
        question = {"role": "user", "content": draw.choice(REQUESTS).format(**fields)}
        answer = {"role": "assistant", "content": json.dumps(fields)}
        lines.append(json.dumps({"messages": [question, answer]}) + "\n")
    Path(path).write_text("".join(lines))


write("train.jsonl", TRAINING_TASKS, 120)
write("val.jsonl", VALIDATION_TASKS, 12)
