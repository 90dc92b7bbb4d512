"""Writing a ported model as Python source on `polymp.nn` and `polymp.ops`."""

from polymp.porting.source.file import source_of

__all__ = ["source_of"]
