"""Imports the model code of PaddleClas, PaddleSeg, PaddleX and PaddleNLP, and nothing else of them.

Each is installed with `--no-deps`. The `__init__` files that would import a whole toolkit are
skipped, and libraries that the model code never calls get an empty stand-in.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from unittest.mock import MagicMock

import paddle

ROOTS = ("paddleclas", "paddleseg", "paddlex", "paddlenlp")
RUN_ANYWAY = ("paddleseg.models.layers", "paddleseg.cvlibs", "paddlenlp.layers")
# These download, convert and log.
SKIPPED = (
    ".model_utils",
    ".configuration_utils",
    ".conversion_utils",
    ".converter",
    ".transformers.utils",
    ".log",
    ".logging",
)
UNUSED = ("cv2", "prettytable", "requests", "scipy", "six", "skimage", "sklearn", "visualdl")


class PretrainedModel(paddle.nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.config = config


class PretrainedConfig:
    tensor_parallel_degree = sep_parallel_degree = pipeline_parallel_degree = 1

    def __init__(self, **settings):
        vars(self).update({"num_labels": 3} | settings)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


STAND_INS = {
    "PretrainedModel": PretrainedModel,
    "PretrainedConfig": PretrainedConfig,
    "BatchNormHFStateDictMixin": type("Mixin", (), {}),
    "adapt_stale_fwd_patch": lambda layer, name, value: value,
    "register_base_model": lambda model: model,
}


class Finder:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ROOTS:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            is_skipped = spec and (spec.submodule_search_locations or name.endswith(SKIPPED))
            if is_skipped and name not in RUN_ANYWAY:
                spec.loader = self
            return spec
        if name.partition(".")[0] in UNUSED:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            inner, path = f"{module.__name__}.{name}", vars(module).get("__path__")
            if path and importlib.machinery.PathFinder.find_spec(inner, path):
                return importlib.import_module(inner)
            return STAND_INS.get(name) or MagicMock()

        module.__getattr__ = member


def load(name):
    """Return "module:attribute" from one of the packages."""
    module, _, attribute = name.partition(":")
    sys.meta_path.insert(0, finder := Finder())
    try:
        return getattr(importlib.import_module(module), attribute)
    finally:
        sys.meta_path.remove(finder)
        for each in [key for key, x in sys.modules.items() if vars(x).get("__loader__") is finder]:
            if (
                each.partition(".")[0] in UNUSED
            ):  # or the next library would take it for the real one
                del sys.modules[each]
