"""ladle for PyTorch."""

from ladle._extras import needs_extra

with needs_extra("torch", "ladle.torch"):
    from ladle.torch._collector import Collector
    from ladle.torch._loader import Loader, split_and_load

__all__ = ["Collector", "Loader", "split_and_load"]
