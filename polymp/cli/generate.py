"""`polymp generate`."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

import polymp
from polymp.cli import options
from polymp.cli.inputs import Inputs
from polymp.cli.launch import check_start
from polymp.data.conversations import Conversation
from polymp.distributed import environment
from polymp.distributed.mesh import check_device
from polymp.errors import SetupError, check_choice, check_integer, check_number, printable
from polymp.models.generation import Generator, Sampling
from polymp.native.arrays import SHORT_NAMES

_OWN = "the model's own"
# Through these, a model's text could clear a terminal or write to its clipboard.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Option(help="The user's message, or the text to continue.")],
    system: Annotated[str | None, typer.Option(help="A system message before it.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="Stop after this many tokens.")] = 256,
    temperature: Annotated[
        float, typer.Option(help="Above 0, tokens are drawn at random.", show_default="greedy")
    ] = 0.0,
    top_k: Annotated[
        int | None, typer.Option(help="Draw only among this many; 0 for all.", show_default=_OWN)
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Or among those that make up this share.", show_default=_OWN),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, earlier tokens are less likely.", show_default=_OWN),
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides those draws.")] = 0,
    precision: Annotated[str, typer.Option(help="fp32, bf16 or fp16.")] = "fp32",
    device: options.Device = None,
) -> None:
    """Stream a model's answer to a prompt, or its continuation if it has no chat template."""
    check_integer("--max-tokens", max_tokens)
    check_number("--temperature", temperature)
    check_integer("--seed", seed, 0)
    check_choice("--precision", precision, SHORT_NAMES)
    check_device(device)
    if environment.world_size() > 1:
        raise SetupError("polymp generate runs in one process. Start it without a launcher.")
    inputs = Inputs(model)
    inputs.check_trained()
    inputs.check_takes_text()
    tokenizer, is_chat = inputs.tokenizer, not raw and inputs.tokenizer.has_chat_template
    ids = _prompt_ids(inputs, prompt, system, is_chat)
    given = {"top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
    defaults = inputs.files.generation_config()
    chosen: dict[str, Any] = {
        name: defaults.get(name) if each is None else each for name, each in given.items()
    }
    sampling = Sampling(temperature, seed, **{k: v for k, v in chosen.items() if v is not None})
    ends = {*inputs.files.end_tokens(), tokenizer.end_of_text}
    ends |= {tokenizer.end_of_turn} if is_chat else set()
    for notice in inputs.notices:
        print(notice, file=sys.stderr)
    check_start()

    polymp.init(seed=seed, device=device)
    from polymp.models import pretrained  # importing it binds the backend

    loaded = pretrained.load_language_model(inputs.files)
    generator = Generator(polymp.merge_lora(loaded) if inputs.files.adapter else loaded, precision)
    room = (inputs.longest or sys.maxsize) - len(ids) + 1
    answer = _Answer(generator.tokens(ids, sampling), ends, min(max_tokens, room))
    for piece in tokenizer.stream(answer, after=() if is_chat else ids):
        print(_CONTROLS.sub(_escaped, piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print(flush=True)
    if not answer.has_ended:
        limit = f"--max-tokens {max_tokens}" if max_tokens <= room else "the model's length"
        print(f"Stopped at {limit}.", file=sys.stderr)


def _escaped(control: re.Match[str]) -> str:
    return printable(control[0])


class _Answer:
    """The tokens before the first end token, and at most `most` of them."""

    def __init__(self, tokens: Iterable[int], ends: set[int | None], most: int) -> None:
        self._tokens, self._ends, self.has_ended = itertools.islice(tokens, most), ends, False

    def __iter__(self) -> Iterator[int]:
        for token in self._tokens:
            if token in self._ends:
                self.has_ended = True
                return
            yield token


def _prompt_ids(inputs: Inputs, prompt: str, system: str | None, is_chat: bool) -> list[int]:
    if system is not None and not is_chat:
        raise SetupError("--system needs a model with a chat template, and does not go with --raw.")
    if is_chat:
        turns = {"system": system, "user": prompt}
        messages = [{"role": k, "content": text} for k, text in turns.items() if text is not None]
        template = inputs.tokenizer.chat_template()
        prompt = template.render(Conversation("The prompt", messages), for_an_answer=True)
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise SetupError(f"The prompt is not valid Unicode: {error.reason}.") from error
    # A template writes the start token itself.
    ids: list[int] = inputs.tokenizer.encode(prompt, as_prompt=not is_chat).tolist()
    if not ids:
        raise SetupError("--prompt is empty, and the model has no start token to continue from.")
    if inputs.longest and len(ids) > inputs.longest:
        raise SetupError(
            f"The prompt has {len(ids):,} tokens, but the model takes {inputs.longest:,}."
        )
    if max(ids) >= (vocabulary := inputs.files.config.vocab_size):
        raise SetupError(
            f"The prompt has the token id {max(ids)}, but the model's vocab_size is {vocabulary}."
        )
    return ids
