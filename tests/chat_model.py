"""A small chat model's folder, with a real tokenizer and without weights."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL = ["<begin>", "<end>", "<turn>", "<done>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<done>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "very black indeed"}
CHATS = [
    {"prompt": f"What colour is {thing}?", "completion": f"It is {colour}."}
    for thing, colour in COLOURS.items()
]


def write_chat_model(folder, template=TEMPLATE, **config):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    words = [text for chat in CHATS for text in chat.values()]
    tokenizer.train_from_iterator([*words, "user", "assistant"], trainer)
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "model_type": "llama"}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 1}
    tokens = {"bos_token": "<begin>", "eos_token": {"content": "<end>", "__type": "AddedToken"}}
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(sizes | config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"chat_template": template}))
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path
