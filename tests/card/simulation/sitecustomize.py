"""With this folder on PYTHONPATH, every process that imports PyTorch finds simulated cards."""

import importlib
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = super().find_spec(name, path, target)
        spec.loader = Loader(name, spec.origin)
        return spec


class Loader(SourceFileLoader):
    def exec_module(self, module):
        # PyTorch looks for CUDA's hooks only once, while it is imported.
        importlib.import_module("simulated_card.device").load(module.__path__[0])
        super().exec_module(module)
        for part in "dispatch", "cuda_api", "nccl":
            importlib.import_module(f"simulated_card.{part}").install()


sys.meta_path.insert(0, Finder)
