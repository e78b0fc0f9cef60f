"""ladle for PyTorch Lightning."""

from _ladle_lightning.resume import ResumeHooks
from ladle._errors import needs_extra

with needs_extra("lightning", "ladle.lightning"):
    from lightning.pytorch import Callback

__all__ = ["ExactResume"]


class ExactResume(ResumeHooks, Callback):
    """Resumes ladle's training loaders exactly, and gives each of their passes a new order.

    Installing ladle adds this behaviour to every Trainer. Pass the callback yourself only where
    Lightning cannot see ladle's entry points, as when ladle is run from a folder on the path.

    >>> import ladle.lightning
    >>> callbacks = [ladle.lightning.ExactResume()]  # for lightning.Trainer(callbacks=callbacks)
    """
