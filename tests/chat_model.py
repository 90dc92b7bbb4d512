"""A small chat model's folder, with a byte-level BPE tokenizer and without weights."""

import json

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
# A byte without a glyph is spelt with a letter from 256 on: Ġ is a space, and Ċ a line break.
BYTES = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
WORDS = "user assistant What It ĠIt Ġis Ġcolour Ġsnow Ġblue ĊĊ"


def tokenizer_file():
    """Written by hand, because the library's way of building one differs between its versions."""
    merges = [(word[:n], word[n]) for word in WORDS.split() for n in range(1, len(word))]
    merges = sorted(set(merges), key=lambda pair: (pair[0][0] != "Ġ", len(pair[0]), pair))
    vocabulary = {token: n for n, token in enumerate([*SPECIAL, *BYTES, *map("".join, merges)])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": text, "special": True, **flags} for n, text in enumerate(SPECIAL)]
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(map(" ".join, merges))}
    parts = {"pre_tokenizer": by_bytes, "decoder": by_bytes, "model": model}
    return {"version": "1.0", "added_tokens": added, **parts}


def write_chat_model(folder, template=TEMPLATE, **config):
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "model_type": "llama"}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 1}
    tokens = {"bos_token": "<begin>", "eos_token": {"content": "<end>", "__type": "AddedToken"}}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_file()))
    (folder / "config.json").write_text(json.dumps(sizes | config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"chat_template": template}))
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path
