"""Chats: their text, which of their tokens count, and their batches."""

import csv
import dataclasses
import itertools
import json

import numpy as np
import pytest
import transformers
from chat_model import CHATS, TEMPLATE, write_chat_model, write_lines

from polymp import SetupError
from polymp.data import batches, chat_template
from polymp.data.chats import ChatLimit
from polymp.data.corpus import Corpus
from polymp.data.tokenizer import Tokenizer


def turns(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, *turns("Say: It is blue.", " It is blue. ", "Und? 😀", "Grün 😀")]
FUNCTION = {"name": "look", "arguments": '{"city": "Oslo"}'}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]}
# Each template has one of the habits of published ones, and the texts that should count.
TEMPLATES = {
    "plain turns": (TEMPLATE, [" It is blue. <done>", "Grün 😀<done>"]),
    "trims, and pads the end token": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content | trim }} "
        "{{ eos_token }}{% else %}[{{ m.content }}]\n{% endif %}{% endfor %}",
        ["It is blue. <end>", "Grün 😀 <end>"],
    ),
    "ends its headers with a blank line": (
        "{% for m in messages %}<turn>{{ m.role }}\n\n{{ m.content | trim }}<done>{% endfor %}"
        "{{ '<turn>assistant\\n\\n' if add_generation_prompt }}",
        ["It is blue.<done>", "Grün 😀<done>"],
    ),
    "has a space that joins the answer's first word": (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<end>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        [" It is blue.<end>", " Grün 😀<end>"],
    ),
    "moves the system message to the last question": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}<turn>"
        "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}<turn>"
        "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
        [" It is blue. <end>", "Grün 😀<end>"],
    ),
    "adds to the last answer only": (
        "{% for m in messages %}<turn>{{ '(no thoughts)\\n' if loop.index == 5 }}"
        "{{ m.content }}<done>\n{% endfor %}{{ '<turn>' if add_generation_prompt else '<end>' }}",
        [" It is blue. <done>", "(no thoughts)\nGrün 😀<done>"],
    ),
    "ends the last answer with another token": (
        "{% for m in messages %}<turn>{{ m.content | trim }}"
        "{{ '<end>' if loop.last and m.role == 'assistant' else '<done>' }}{% endfor %}"
        "{{ '<turn>' if add_generation_prompt }}",
        ["It is blue.<done>", "Grün 😀<end>"],
    ),
    "has a generation prompt that no answer follows": (
        "{% for m in messages %}<turn>{{ m.content | trim }}<done>{% endfor %}"
        "{{ '<turn><begin>' if add_generation_prompt }}",
        ["It is blue.<done>", "Grün 😀<done>"],
    ),
    "marks the answers, and has no special token": (
        "{% for m in messages %}{% if m.role == 'assistant' %}A:\n{% generation %}"
        "{{ m.content | trim }}{% endgeneration %}{{ '\\n' }}{% continue %}{% endif %}"
        "Q: {{ m.content | tojson }}\n{% endfor %}{{ 'A:\\n' if add_generation_prompt }}",
        ["It is blue.\n", "Grün 😀\n"],
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(records, template=TEMPLATE, length=1024, cuts=True):
        tokenizer = Tokenizer(write_chat_model(tmp_path / "model", template))
        is_path = not isinstance(records, list)
        path = records if is_path else write_lines(tmp_path / "chats.jsonl", records)
        return Corpus.read(path, tokenizer, 320, ChatLimit(length, cuts))

    return read


def their_tokenizer(tmp_path):
    return transformers.AutoTokenizer.from_pretrained(tmp_path / "model")


def counted(corpus, tmp_path):
    runs = itertools.groupby(corpus.tokens[:, 1].tolist(), lambda target: target >= 0)
    return [their_tokenizer(tmp_path).decode(list(ids)) for counts, ids in runs if counts]


@pytest.mark.parametrize("habit", TEMPLATES)
def test_only_the_answers_count_in_the_tokens_that_transformers_makes(read, tmp_path, habit):
    template, answers = TEMPLATES[habit]
    corpus = read([{"messages": CHAT}], template)
    expected = their_tokenizer(tmp_path).apply_chat_template(CHAT)["input_ids"]
    tokens, targets = corpus.tokens.T
    assert tokens.tolist() == expected[: len(tokens)]
    assert (targets == expected[1 : len(tokens) + 1])[targets >= 0].all()
    assert counted(corpus, tmp_path) == answers
    assert corpus.count == (targets >= 0).sum()


def test_a_tool_call_counts_and_its_result_does_not(read, tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<turn>{{ m.content }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}<end>{% else %}<done>{% endif %}"
        "{% endfor %}{{ '<turn>' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>", "a": 1}]}
    result = {"role": "tool", "content": "blue", "tool_calls": None}
    messages = [*turns("Sky?"), call, result, {"role": "assistant", "content": "Blue."}]
    corpus = read([{"messages": messages, "tools": [{"name": "look"}]}], template)
    assert counted(corpus, tmp_path) == ['[{"name": "<é>", "a": 1}]<end>', "Blue.<done>"]
    assert their_tokenizer(tmp_path).decode(corpus.tokens[:, 0]).startswith('[{"name": "look"}]')


def test_every_spelling_of_a_chat_gives_the_same_tokens(read, tmp_path):
    question, answer = turns(*CHATS[0].values())
    asked, said = CHATS[0].values()
    parts = {"Role": "Assistant", "Content": [{"type": "text", "text": answer["content"]}]}
    spellings = [
        CHATS[0],
        {"Messages": [question, answer], "id": 3},
        {"messages": [question, parts, *turns("Thanks.")]},
        {"messages": json.dumps([question, answer])},
        {"prompt": [question], "completion": [answer]},
        {"text": "A title", "label": "colours", "system": "", **CHATS[0]},
        {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]},
        {"instruction": asked, "input": "", "output": said, "text": "Both, in Alpaca's words"},
    ]
    corpus = read(spellings)
    first, *others = np.split(corpus.tokens, len(spellings))
    assert all(np.array_equal(first, each) for each in others)
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Completion"], CHATS[0].values()])
    assert np.array_equal(read(tmp_path / "chats.csv").tokens, first)
    assert np.array_equal(read(write_lines(tmp_path / "c.jsonl.txt", CHATS[:1])).tokens, first)


def test_a_system_field_an_input_and_a_history_become_turns(read):
    messages = turns("a", "b", "c\n\nd", "e")
    spellings = [
        {"messages": [SYSTEM, *messages]},
        {"system": SYSTEM["content"], "messages": messages},
        {"system": SYSTEM["content"], "history": [["a", "b"]]}
        | {"instruction": "c", "input": "d", "output": "e"},
    ]
    first, *others = np.split(read(spellings).tokens, 3)
    assert all(np.array_equal(first, each) for each in others)


def test_answers_in_the_prompt_or_of_weight_0_do_not_count(read, tmp_path):
    unweighted = turns("a", "b", "c", "d")
    unweighted[1]["weight"] = "0"
    records = [{"prompt": turns("a", "b", "c"), "completion": "e"}, {"messages": unweighted}]
    records += [{**CHATS[0], "label": False}]
    assert counted(read(records), tmp_path) == ["e<done>", "d<done>"]


REASONS = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<done>\n{% endfor %}"
    "{{ '<turn>assistant\\n' if add_generation_prompt }}"
)


@pytest.mark.parametrize("name", ["reasoning", "thinking", "reasoning_content"])
def test_the_last_answers_reasoning_counts_from_the_generation_prompt_on(read, tmp_path, name):
    messages = [{**each, name: "Add."} for each in turns("a", "b", "c", "5", "Thanks.")]
    corpus = read([{"messages": messages}], REASONS)
    assert counted(corpus, tmp_path) == ["b<done>", "<think>Add.</think>5<done>"]


def test_a_template_that_drops_what_is_to_be_learnt_is_refused(read):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.raises(SetupError, match="leaves out the text of message 2, at 'Add'"):
        read([{"prompt": "a", "completion": "<think>Add.</think>5"}], template)
    with pytest.raises(SetupError, match="leaves out message 1"):
        read([{"messages": CHAT}], TEMPLATE.replace("in messages", "in messages[1:]"))


@pytest.mark.parametrize(
    "arguments", ["call.arguments | tojson", "'' + call.arguments"], ids=["parsed", "as text"]
)
def test_rounds_of_tool_calls_under_a_template_with_a_state(read, tmp_path, arguments):
    """Only the first call gets a header, and only if its content is None."""
    template = (
        "{% set seen = namespace(call=false) %}{% for m in messages %}"
        "{% if m.role == 'assistant' and m.content is none %}"
        "{% set call = m.tool_calls[0].function %}"
        "{{ '<turn>' if not seen.call }}{% set seen.call = true %}"
        "{{ call.name }}{{ ARGUMENTS }}<end>"
        "{% elif m.role == 'assistant' %}<turn>{{ m.content }}<end>"
        "{% else %}[{{ m.content }}]{% endif %}{% endfor %}{{ '<turn>' if add_generation_prompt }}"
    ).replace("ARGUMENTS", arguments)
    one_round = [CALL, {"role": "tool", "content": "cold"}]
    messages = [*turns("a"), *one_round * 2, {"role": "assistant", "content": "b"}]
    expected = ['look{"city": "Oslo"}<end>'] * 2 + ["b<end>"]
    assert counted(read([{"messages": messages}], template), tmp_path) == expected


def test_answers_that_follow_no_question_are_found(read, tmp_path):
    said = [{"role": "assistant", "content": text} for text in "abc"]
    messages = [said[0], *turns("?"), {**said[1], "weight": 0}, said[2]]
    assert counted(read([{"messages": messages}]), tmp_path) == ["a<done>", "c<done>"]


def test_a_long_chat_renders_a_bounded_number_of_messages_for_each_of_its_own(read, monkeypatch):
    render, rendered = chat_template.ChatTemplate.render, []

    def counting(self, chat, **options):
        rendered.append(len(chat.messages))
        return render(self, chat, **options)

    monkeypatch.setattr(chat_template.ChatTemplate, "render", counting)
    assert read([{"messages": turns(*"ab" * 600)}], length=10**5).count == 2 * 600
    assert sum(rendered) < 6 * 1200


def test_the_tokenizer_is_transformers_own(tmp_path):
    folder = write_chat_model(tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    del config["eos_token"]
    added = {str(len(their_vocabulary := Tokenizer(folder)._library)): {"content": "<new>"}}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"added_tokens_decoder": added})
    )
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<done>"}')
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), Tokenizer(folder)
    assert ours.encode("<new>").tolist() == [len(their_vocabulary)]
    assert ours.end_of_text == theirs.eos_token_id


def test_each_of_several_documents_ends_with_the_end_token(read, tmp_path):
    def text_of(*documents):
        tokens = read([{"text": each, "prompt": "Write."} for each in documents]).tokens
        return their_tokenizer(tmp_path).decode(tokens)

    assert (text_of("a", "b"), text_of("a")) == ("a<end>b<end>", "a")


def test_what_is_cut_or_dropped_is_counted_and_placed(read, tmp_path):
    whole = len(read([CHATS[0]]).tokens)
    assert read([CHATS[0]], length=whole).notices[-1] == "No chat was cut or dropped."
    long_question = {"prompt": "snow " * 99, "completion": "No."}
    records = [CHATS[0], {**CHATS[0], "label": False}, CHATS[3], long_question, CHATS[3]]
    corpus = read(records, length=whole)
    assert np.diff(corpus.bounds).tolist() == [whole] * 3
    path = tmp_path / "chats.jsonl"
    assert corpus.notices[-4:-1] == [
        f"1 chat was left out by a weight or a label, first {path}, line 2.",
        f"2 chats were cut to {whole} tokens, first {path}, line 3.",
        f"1 chat was dropped for having no answer within {whole} tokens, first {path}, line 4.",
    ]
    with pytest.raises(SetupError, match=r"no chat to learn from.*--seq-len"):
        read(records, length=3)
    with pytest.raises(SetupError, match=f"line 3, has more than the {whole} tokens"):
        read(records, length=whole, cuts=False)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "Hello"}, "cannot be mixed"),
        ({"prompt": "a"}, 'nothing under "completion"'),
        ({"prompt": "a", "completion": 4}, '4 under "completion"'),
        ({"input": "a", "output": "b"}, 'nothing under "instruction"'),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": [*turns("a"), {"role": "robot", "content": "b"}]}, "message 2, .*'robot'"),
        ({"messages": turns("a")}, "has no answer"),
        ({"messages": [*turns("a"), {**turns("a", "b")[1], "weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [*turns("a"), {**turns("a", "b")[1], "thinking": "c"}]}, "the reasoning"),
        ({"messages": [*turns("a"), CALL]}, "leaves out the tool calls of message 2"),
        ({**CHATS[0], "tools": [{"name": "look"}]}, 'leaves out its "tools"'),
        ({**CHATS[0], "label": 0}, "may mark a bad answer"),
        ({**CHATS[0], "rejected": "No."}, "preferences"),
        ({"system": "Other.", "messages": CHAT}, "another system message"),
        ({"messages": turns("a", None)}, 'None under "content"'),
        ({"messages": turns([{"type": "image"}], "b")}, "must be text"),
        ({"messages": turns("a", "\ud83d")}, "not valid Unicode"),
        ({"messages": CHAT}, "No system messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(read, record, cause):
    strict = "{{ raise_exception('No system messages') if messages[0].role == 'system' }}"
    with pytest.raises(SetupError, match=rf"chats\.jsonl, line 2\b.*{cause}"):
        read([CHATS[0], record], strict + TEMPLATE)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        ("{% for %}", "Expected an expression"),
        ("{{ messages[0].content }}", "leaves out the text of message 2"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "too large"),
        ("{{ 'a'.ljust(10**8) }}", "too large"),
        ("{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}", "ran"),
    ],
)
def test_a_template_stays_in_its_sandbox(read, template, cause, monkeypatch):
    monkeypatch.setattr(chat_template, "SECONDS", 0.5)
    with pytest.raises(SetupError, match=cause):
        read(CHATS, template)


def test_the_template_is_found_wherever_transformers_saves_it(read, tmp_path):
    expected = read(CHATS).tokens
    named = [{"name": "rag", "template": "?"}, {"name": "default", "template": TEMPLATE}]
    assert np.array_equal(read(CHATS, named).tokens, expected)
    saved_on_windows = TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "model" / "chat_template.jinja").write_bytes(saved_on_windows)
    assert np.array_equal(read(CHATS, "stale").tokens, expected)


def chats_in(micro_batch):
    """Take a packed micro-batch apart, into each chat's (token, target) up to its last target."""
    for tokens, starts, keep, targets in zip(*micro_batch.values(), strict=True):
        spread = np.full_like(tokens, -100)
        spread[keep[targets >= 0]] = targets[targets >= 0]
        for chat in np.split(np.stack([tokens, spread], 1), np.unique(starts)[1:]):
            if end := np.flatnonzero(chat[:, 1] >= 0).max(initial=-1) + 1:
                yield chat[:end].tolist()


@pytest.mark.parametrize("for_graph", [False, True])
@pytest.mark.parametrize("micro_batch", [None, 1, 3])
def test_packed_batches_have_every_chat_once(read, micro_batch, for_graph):
    corpus = read([{"prompt": "snow " * n, "completion": str(n)} for n in range(0, 200, 5)])
    chats = batches.for_training(corpus, 64, 3)
    expected = sorted(each.tolist() for each in np.split(corpus.tokens, corpus.bounds[1:-1]))
    ranks = [batches.Batching(10, rank, 3, micro_batch, for_graph) for rank in range(3)]
    orders = [chats.training_order(0, seen, 10) for seen in range(0, 40, 10)]
    epoch = [chats.batch(order, rank) for order in orders for rank in ranks]
    ranks = [dataclasses.replace(rank, size=13) for rank in ranks]  # the last batch has one chat
    for found in epoch, [each for rank in ranks for each in chats.evaluation_batches(rank)]:
        passes = [one_pass for batch in found for one_pass in batch]
        assert sorted(chat for one_pass in passes for chat in chats_in(one_pass)) == expected
        assert max(len(list(chats_in(each))) for each in passes) <= (micro_batch or 13)
        assert all(each["tokens"].shape[1] % 3 == 0 for each in passes)
    assert sum(map(chats.tokens, orders)) == len(corpus.tokens)


def skewed_chats():
    bounds = np.cumsum([0, *np.random.default_rng(0).lognormal(4.5, 0.6, 500).astype(int) + 2])
    return batches.PackedChats(np.ones((bounds[-1], 2), np.int64), bounds, 1)


def test_ranks_get_about_equally_many_tokens_and_hardly_any_padding():
    chats = skewed_chats()
    for seen in range(0, 480, 24):
        order = chats.training_order(0, seen, 24)
        shares = [chats.batch(order, batches.Batching(24, rank, 3)) for rank in range(3)]
        sizes = [only["tokens"].size for (only,) in shares]
        assert max(sizes) < 1.1 * min(sizes)
        assert 0 <= sum(sizes) - chats.tokens(order) < 3 * 8


def test_a_graph_gets_few_shapes_and_the_same_on_every_rank_and_pass():
    chats, shapes, padded, real = skewed_chats(), set(), 0, 0
    ranks = [batches.Batching(24, rank, 2, 6, for_graph=True) for rank in range(2)]
    orders = [chats.training_order(0, seen, 24) for seen in range(0, 24_000, 24)]
    for order in orders:
        passes = [one_pass for rank in ranks for one_pass in chats.batch(order, rank)]
        (shape,) = {tuple(array.shape for array in each.values()) for each in passes}
        shapes.add(shape)
        padded, real = padded + 4 * passes[0]["tokens"].size, real + chats.tokens(order)
    assert len(shapes) <= 5
    assert padded < 1.4 * real
    longest = max(range(chats.count), key=lambda index: chats.tokens([index]))
    assert sum(len(list(chats_in(each))) for each in chats.batch([longest] * 24, ranks[0])) == 12


def test_streamed_text_has_whole_characters(tmp_path):
    text = "It is grün 😀, � and 白."
    for tokenizer in (Tokenizer(), Tokenizer(write_chat_model(tmp_path))):
        ids = tokenizer.encode(text).tolist()
        pieces = list(tokenizer.stream(ids[1:], after=ids[:1]))
        assert tokenizer.decode(ids[:1]) + "".join(pieces) == text
        assert "😀" in pieces
