"""ladle for PyTorch Lightning."""

import math
from typing import Any

from ladle._errors import needs_extra
from ladle._loader.loader import Loader

with needs_extra("lightning", "ladle.lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader

__all__ = ["ExactResume"]

_MAX_PASSES = 2**32  # per epoch, beside a loader that has no length


class ExactResume(Callback):
    """Restores ladle's training loaders from a checkpoint wherever Lightning does not.

    Lightning skips that if `estimated_stepping_batches` was read. The callback also gives a new
    order to each pass of a short loader that Lightning cycles beside a longer one.

    >>> import ladle.lightning
    >>> callbacks = [ladle.lightning.ExactResume()]  # for lightning.Trainer(callbacks=callbacks)
    """

    def __init__(self) -> None:
        self._states: list[dict[str, Any]] = []
        self._held: list[Loader] = []

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        self._states = loop.get("combined_loader", []) if trainer.state.fn == "fit" else []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        states, self._states = self._states, []
        loaders = [one for one in _loaders(trainer) if hasattr(one, "load_state_dict")]
        if states and len(states) != len(loaders):
            raise ValueError(
                f"The checkpoint has the states of {len(states)} training loaders, but there are "
                f"{len(loaders)} now. Resume with the same loaders, or load only the weights."
            )
        for loader, state in zip(loaders, states, strict=False):
            if isinstance(loader, Loader):
                loader.load_state_dict(state)
        trainer.fit_loop.setup_data()  # any reload that is due would come after the last hook
        self.on_train_epoch_start(trainer, pl_module)  # which a resume within an epoch skips
        # The module's own hook comes after this one, and may peek at a batch.
        self._held = [one for one in loaders if isinstance(one, Loader)]
        for loader in self._held:
            loader._cursor.hold(True)

    def on_train_batch_start(self, *arguments: Any, **keywords: Any) -> None:
        while self._held:
            self._held.pop()._cursor.hold(False)

    teardown = on_train_batch_start  # in case no batch was trained on

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for loader in (one for one in _loaders(trainer) if isinstance(one, Loader) and len(one)):
            passes = min(trainer.num_training_batches / len(loader), _MAX_PASSES)
            loader._passes_per_epoch = max(math.ceil(passes), 1)
            loader.sampler.set_epoch(trainer.current_epoch)


def _loaders(trainer: Trainer) -> list[Any]:
    return CombinedLoader(trainer.train_dataloader).flattened
