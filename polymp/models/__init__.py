"""Ready-made models. Naming any but `LlamaConfig` imports the framework and fixes the backend."""

from typing import TYPE_CHECKING

from polymp.models.config import LlamaConfig
from polymp.support.lazy import attribute_loader

if TYPE_CHECKING:
    from polymp.models.llama import Llama, count_tokens, next_token_loss
    from polymp.models.pretrained import load_llama
else:
    __getattr__ = attribute_loader(__name__)

__all__ = ["Llama", "LlamaConfig", "count_tokens", "load_llama", "next_token_loss"]
