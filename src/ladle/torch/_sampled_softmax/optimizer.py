"""The head's own optimiser, which collects the gradients of the rows that were used."""

import math
import warnings

import torch

from ladle.torch._sampled_softmax.ranks import Ranks
from ladle.torch._sampled_softmax.rows import ClassRows

_MAX_CALLS_PER_STEP = 256
SCALED_EXPONENT = 4  # below this, the loss was not scaled up
_SCALE_JUMP = 7  # a batch size would have to change 16,000-fold to move the exponent so far
_STALLED = 1e-8  # a squared step, in units of lr


class RowAdagrad:
    def __init__(self, exponent: int | None = None) -> None:
        # Of the norm of the losses' gradient at the last step, which shows any loss scale.
        self.exponent, self._has_stepped = exponent, False
        # Per call since the last step: the rows' places, and the weights that receive the gradient.
        self.used: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._squared_norms: list[torch.Tensor] = []

    def remember(self, places: torch.Tensor, weight: torch.Tensor) -> None:
        self.used.append((places, weight))
        if len(self.used) == _MAX_CALLS_PER_STEP + 1:
            warnings.warn(
                f"SampledSoftmax was called over {_MAX_CALLS_PER_STEP} times without a step, and "
                "keeps each call's rows. Optimisers do not update it: call head.step() after "
                "backward(), or head.eval() to evaluate.",
                stacklevel=2,
            )

    def watch(self, losses: torch.Tensor) -> None:
        norms = self._squared_norms
        losses.register_hook(lambda gradient: norms.append(gradient.detach().square().sum()))  # type: ignore[no-untyped-call]

    def zero_grad(self) -> None:
        for _, weight in self.used:
            weight.grad = None
        self._squared_norms.clear()

    def step(self, rows: ClassRows, ranks: Ranks, lr: float) -> bool:
        """Returns whether it updated the rows."""
        if not self.used:
            return False
        (places, gradient), norms = self._summed(), self._squared_norms
        self.used, self._squared_norms = [], []
        if ranks.size > 1:  # a shard's gradient is that of all ranks' losses already
            gradient = (gradient if rows.shard.ranks > 1 else ranks.sum(gradient)) / ranks.size
        sums = [gradient.square().sum(), sum(norms, gradient.new_zeros(()))]
        squared, squared_norm = ranks.sum(torch.stack(sums)).tolist()
        if not math.isfinite(squared + squared_norm):
            warnings.warn(
                "SampledSoftmax skipped a step, since its gradient was not finite. Unless a "
                "GradScaler is still calibrating, look for NaN or overflow in the features.",
                stacklevel=4,
            )
            return False
        may_be_scaled = self.exponent is None and squared_norm > 0
        if squared_norm:
            self._follow_loss_scale(rows, round(math.log2(math.sqrt(squared_norm) / ranks.size)))
        steps = rows.update(places, gradient, lr)
        if may_be_scaled and len(steps) and 0 < steps.max() < _STALLED:
            warnings.warn(
                "SampledSoftmax's steps are over 10,000 times smaller than lr. If an older ladle "
                "trained its checkpoint under a GradScaler, use one again, or divide the "
                "checkpoint's squares by the square of that scale.",
                stacklevel=4,
            )
        return True

    def _summed(self) -> tuple[torch.Tensor, torch.Tensor]:
        parts = [(some, torch.zeros_like(w) if w.grad is None else w.grad) for some, w in self.used]
        if len(parts) == 1:
            return parts[0]
        places = torch.unique(torch.cat([some for some, _ in parts]))
        gradient = parts[0][1].new_zeros(len(places), parts[0][1].shape[1])
        for some, part in parts:
            gradient.index_add_(0, torch.searchsorted(places, some), part)
        return places, gradient

    def _follow_loss_scale(self, rows: ClassRows, exponent: int) -> None:
        """Adagrad ignores a constant loss scale, but one that comes or goes must be undone."""
        if self.exponent is not None:
            low, high = sorted([exponent, self.exponent])
            # Any other jump is a weight on the loss, which is meant to change the step.
            is_scale = high >= SCALED_EXPONENT and (low < SCALED_EXPONENT or not self._has_stepped)
            if is_scale and high - low >= _SCALE_JUMP:
                rows.squares.mul_(4.0 ** (exponent - self.exponent))
        self.exponent, self._has_stepped = exponent, True
