"""Loading a model of transformers, and making up an example call of it from its config."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from polymp.errors import SetupError, import_extra
from polymp.interfaces.types import Array
from polymp.porting.folder import COMPANIONS
from polymp.registry import backend
from polymp.support import listing
from polymp.weight_files import hub
from polymp.weight_files.companions import companions_in

# These sizes are unlike each other and unlike a picture's three channels, so that the capture
# cannot take two dimensions for one.
_ROWS, _CHOICES, _LENGTH, _TARGET_LENGTH, _PADDING = 2, 4, 10, 7, 3
_AUDIO_SAMPLES, _IMAGE_SIZE = 4000, 224
_IGNORED_LABEL = -100
_FLOAT_LABELS = ("regression", "multi_label_classification")
_LABEL_FOR_EACH_TOKEN = (
    "(LM|LMHeadModel|Generation|EncoderDecoderModel|MTModel|TokenClassification)$"
)
_WAY_OUT = "Write a function that returns the model and example inputs, and port FILE.py:FUNCTION."

Example = dict[str, Array]


def load(source: str) -> Any:
    """Return the float32 model of a folder or hub id, as the class that its config names."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        source = str(folder)
        if not (folder / "config.json").is_file():
            raise SetupError(f"{source} has no config.json of transformers. {_WAY_OUT}")
    elif folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", source):
        raise SetupError(f"The model {source!r} is not a folder, a hub id or FILE.py:FUNCTION.")
    if backend().spec.framework != "torch":
        raise SetupError("transformers' models are PyTorch's. Port it with POLYMP_BACKEND=torch.")
    transformers = import_extra("transformers", "transformers")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = _loaded(transformers.AutoConfig, source, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise SetupError(f"{source} is quantized. Port the model that it was made from.")
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(kind := getattr(transformers, name, None), "from_pretrained"):
        raise SetupError(f"{source} is a {name}, which transformers does not have. {_WAY_OUT}")
    options = {"dtype": "float32", "trust_remote_code": False, "output_loading_info": True}
    model, outcome = _loaded(kind, source, **options)
    if missing := sorted(outcome["missing_keys"]):
        raise SetupError(
            f"{source} has no weights for {listing.abridged(missing, 4)}, so its {name} would be "
            f"partly random. {_WAY_OUT}"
        )
    return model


def companions_of(model: Any, source: str) -> dict[str, bytes]:
    """Return the model's config, and the tokenizer and generation config that lie beside it."""
    folder = Path(source).expanduser()
    found = companions_in(
        folder if folder.is_dir() else hub.download(source, COMPANIONS), COMPANIONS
    )
    return found | {"config.json": model.config.to_json_string().encode()}


def example_for(model: Any) -> Example:
    """Return keyword arguments for the model, with labels if its kind of head is known."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    name, random = type(model).__name__, np.random.default_rng(0)
    # A model with two towers, such as CLIP, needs a picture beside the text.
    has_towers = {"input_ids", "pixel_values", "return_loss"} <= taken.keys()
    example: Example = {}
    try:
        for key in ("input_ids", "pixel_values") if has_towers else (model.main_input_name,):
            example |= _INPUTS[key](config, name, random)
        if "decoder_input_ids" in taken and "Classification" not in name:
            example["decoder_input_ids"] = _tokens(config, (_ROWS, _TARGET_LENGTH), random)
        example |= _targets(config, name, example, random)
    except (KeyError, AttributeError):
        raise SetupError(f"polymp cannot make up the {key} of a {name}. {_WAY_OUT}") from None
    return {key: values for key, values in example.items() if key in taken}


def _loaded(kind: Any, source: str, **options: Any) -> Any:
    name, revision = (source, None) if Path(source).is_dir() else hub.split_revision(source)
    try:
        return kind.from_pretrained(name, revision=revision or "main", **options)
    except Exception as error:  # transformers passes on the errors of many libraries
        if "trust_remote_code" in str(error):
            raise SetupError(
                f"{source} needs code of its own, which is not run. {_WAY_OUT}"
            ) from None
        reason = hub.reason_for(error, source)
        raise SetupError(f"transformers cannot load {source}: {reason}") from error


def _tokens(config: Any, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    return random.integers(config.get_text_config().vocab_size, size=shape)


def _text(config: Any, name: str, random: np.random.Generator) -> Example:
    shape = (_ROWS, _CHOICES, _LENGTH) if name.endswith("MultipleChoice") else (_ROWS, _LENGTH)
    mask = np.ones(shape, np.int64)
    mask[-1, ..., -_PADDING:] = 0  # or the comparison would not see whether the mask is obeyed
    example = {"input_ids": _tokens(config, shape, random), "attention_mask": mask}
    if types := getattr(config, "type_vocab_size", 0):
        example["token_type_ids"] = random.integers(types, size=shape)
    return example


def _picture(config: Any, name: str, random: np.random.Generator) -> Example:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    sides = np.broadcast_to(getattr(vision, "image_size", None) or _IMAGE_SIZE, 2)
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    shape = (_ROWS, *frames, getattr(vision, "num_channels", 3), *sides)
    return {"pixel_values": random.standard_normal(shape, np.float32)}


def _spectrogram(config: Any, name: str, random: np.random.Generator) -> Example:
    shape = _ROWS, config.num_mel_bins, 2 * config.max_source_positions  # a stride of 2 comes first
    return {"input_features": random.standard_normal(shape, np.float32)}


def _sound(config: Any, name: str, random: np.random.Generator) -> Example:
    is_raw = hasattr(config, "conv_kernel")
    sizes = [_AUDIO_SAMPLES] if is_raw else [config.max_length, config.num_mel_bins]
    return {"input_values": random.standard_normal((_ROWS, *sizes), np.float32)}


_INPUTS: dict[str, Callable[[Any, str, np.random.Generator], Example]] = {
    "input_ids": _text,
    "pixel_values": _picture,
    "input_features": _spectrogram,
    "input_values": _sound,
}


def _targets(config: Any, name: str, inputs: Example, random: np.random.Generator) -> Example:
    """Return what the head computes its loss from. transformers names a class after its head."""
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if name.endswith("QuestionAnswering"):
        start, end = np.sort(random.integers(_TARGET_LENGTH, size=(2, _ROWS)), axis=0)
        return {"start_positions": start, "end_positions": end}
    if name.endswith("MultipleChoice"):
        return {"labels": random.integers(_CHOICES, size=_ROWS)}
    if re.search("(Sequence|Image|Audio|Video)Classification$", name):
        if config.num_labels == 1 or config.problem_type in _FLOAT_LABELS:
            shape = (_ROWS,) if config.num_labels == 1 else (_ROWS, config.num_labels)
            return {"labels": random.random(shape, np.float32)}
        return {"labels": random.integers(config.num_labels, size=_ROWS)}
    if tokens is None or not re.search(_LABEL_FOR_EACH_TOKEN, name):
        return {}
    if name.endswith("TokenClassification"):
        labels = random.integers(config.num_labels, size=tokens.shape)
    else:
        labels = _tokens(config, tokens.shape, random)
    labels[-1, -_PADDING:] = _IGNORED_LABEL
    return {"labels": labels}
