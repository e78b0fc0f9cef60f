"""ladle for PyTorch."""

from ladle._errors import needs_extra as _needs_extra

with _needs_extra("torch", "ladle.torch"):
    from ladle.torch._collector import Collector
    from ladle.torch._loader import Loader, split_and_load
    from ladle.torch._sampled_softmax.head import SampledSoftmax

__all__ = ["Collector", "Loader", "SampledSoftmax", "split_and_load"]
