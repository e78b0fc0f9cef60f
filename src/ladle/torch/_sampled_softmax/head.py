"""The SampledSoftmax module."""

import math
import numbers
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch.nn import functional

from ladle._arguments import checked_choice, checked_int, checked_seed
from ladle._arrays import Index
from ladle._labels.compact import check_not_negative, draw_negatives, id_array
from ladle.torch._sampled_softmax.rows import ClassRows

_DEFAULT_SCALE = 32.0
_BLOCK_LOGITS = 2**22  # computed at a time when every class is scored
_MAX_CALLS_PER_STEP = 256

_CHECKPOINT_VERSION = 1  # a stored format: see docs/labels.md
_CHECKPOINT_KEYS = ("format", "seed", "draws", "ids", "weight", "squares")


class SampledSoftmax(torch.nn.Module):
    """A classifier's last layer and its loss, with one weight row per class id seen so far.

    In training mode, a call scores the batch's classes and a sample of the others. The rows are not
    parameters, so call `head.step()` after `backward()`, in addition to `optimiser.step()`.

    >>> head = ladle.torch.SampledSoftmax(16)
    >>> head(torch.randn(2, 16), [4, 112_378_570]).backward()
    >>> head.step()

    Args:
        dim: Number of features per row.
        negatives: Number of classes to score besides those of the batch, in total over all ranks.
        lr: Learning rate of row-wise Adagrad. Assign to `head.lr` for a schedule.
        margin: Use cosine logits, and subtract this from the true class's cosine in training.
        scale: Use cosine logits, multiplied by this. Defaults to 32 if `margin` is given.
        seed: Seed for new rows and for the negatives. It must be the same on all ranks.
        group: The process group whose ranks keep identical rows. Defaults to all ranks.
    """

    __module__ = "ladle.torch"

    def __init__(
        self,
        dim: int,
        negatives: int = 8192,
        lr: float = 0.1,
        *,
        margin: float | None = None,
        scale: float | None = None,
        seed: int = 0,
        group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        self._dim = checked_int("dim", dim, 1)
        self._negatives = checked_int("negatives", negatives, 0)
        self.lr = _checked_float("lr", lr)
        self._margin = 0.0 if margin is None else _checked_float("margin", margin)
        if scale is None and margin is not None:
            scale = _DEFAULT_SCALE
        self._scale = None if scale is None else _checked_float("scale", scale)
        if self._scale == 0:
            raise ValueError("scale must be above 0. For dot-product logits, leave it out.")
        self._seed, self._group = checked_seed(seed) % 2**64, group
        weight = torch.empty(0, self._dim, dtype=torch.float32)
        self._rows = ClassRows(torch.empty(0, dtype=torch.int64), weight, weight.new_empty(0))
        self._draws = 0
        # Per call since the last step: the row numbers, and the weights that receive the gradient.
        self._used: list[tuple[torch.Tensor, torch.Tensor]] = []

    def extra_repr(self) -> str:
        cosine = "" if self._scale is None else f", margin={self._margin}, scale={self._scale}"
        return f"{self._dim}, negatives={self._negatives}, lr={self.lr}{cosine}"

    def forward(self, features: torch.Tensor, ids: Any, reduction: str = "mean") -> torch.Tensor:
        """Return the cross-entropy loss. `reduction` is "mean", "sum" or "none" (one per row).

        In eval mode, the loss is exact over all classes seen, has no margin and changes no state.

        >>> ladle.torch.SampledSoftmax(16)(torch.randn(2, 16), [4, 900], reduction="none").shape
        torch.Size([2])
        """
        checked_choice("reduction", reduction, ("mean", "sum", "none"))
        features = self._checked_features(features)
        if isinstance(ids, torch.Tensor):  # NumPy has no bfloat16
            ids = (ids.float() if ids.dtype == torch.bfloat16 else ids).numpy(force=True)
        classes = id_array(ids)
        if classes.shape != features.shape[:1]:
            raise ValueError(
                f"ids must have shape ({len(features)},), one id per row of features, not "
                f"{classes.shape}."
            )
        losses = (self._sampled_losses if self.training else self._exact_losses)(features, classes)
        if reduction == "none":
            return losses
        return losses.mean() if reduction == "mean" else losses.sum()

    @torch.no_grad()
    def step(self) -> None:
        """Update the rows that were used since the last step, and clear their gradients.

        >>> head = ladle.torch.SampledSoftmax(16)
        >>> head(torch.randn(2, 16), [4, 112_378_570]).backward()
        >>> head.step()
        """
        lr = _checked_float("lr", self.lr)
        used, self._used = self._used, []
        if not used:
            return
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for _, w in used]
        rows, gradient = used[0][0], gradients[0]
        if len(used) > 1:
            rows = torch.unique(torch.cat([some for some, _ in used]))
            gradient = self._rows.weight.new_zeros(len(rows), self._dim)
            for (some, _), part in zip(used, gradients, strict=True):
                gradient.index_add_(0, torch.searchsorted(rows, some), part)
        if (size := self._world_size()) > 1:
            distributed.all_reduce(gradient, group=self._group)
            gradient /= size
        if torch.linalg.vector_norm(gradient).isfinite():
            self._rows.update(rows, gradient, lr)
        else:
            warnings.warn(
                "SampledSoftmax skipped a step, since its gradient was not finite. Unless a "
                "GradScaler is still calibrating, look for NaN or overflow in the features.",
                stacklevel=3,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients accumulated since the last step.

        >>> head = ladle.torch.SampledSoftmax(16)
        >>> head(torch.randn(2, 16), [4, 112_378_570]).backward()
        >>> head.zero_grad()
        """
        for _, weight in self._used:
            weight.grad = None

    @torch.no_grad()
    def predict(self, features: torch.Tensor) -> torch.Tensor:
        """Return the id of each row's highest-scoring class, among all classes seen.

        >>> head = ladle.torch.SampledSoftmax(2, lr=1.0)
        >>> head(torch.eye(2), [4, 900]).backward()
        >>> head.step()
        >>> head.predict(torch.eye(2))
        tensor([  4, 900])
        """
        features = self._checked_features(features)
        if not len(self._rows):
            raise RuntimeError("The head has seen no class yet. Train it, or load a checkpoint.")
        best = features.new_full((len(features),), -math.inf)
        best_rows = torch.zeros_like(best, dtype=torch.int64)
        for first, logits in self._all_logits(features):
            scores, rows = logits.max(1)
            best_rows = torch.where(scores > best, first + rows, best_rows)
            best = torch.maximum(best, scores)
        if len(broken := torch.nonzero(~best.isfinite())):
            raise ValueError(
                f"Row {int(broken[0])} of the features has no best class, since it holds NaN or "
                "overflows. Check the model that produced it."
            )
        return self._rows.ids[best_rows]

    def _checked_features(self, features: torch.Tensor) -> torch.Tensor:
        if not isinstance(features, torch.Tensor) or not features.is_floating_point():
            kind = features.dtype if isinstance(features, torch.Tensor) else type(features).__name__
            raise TypeError(f"features must be a floating-point tensor, not {kind}.")
        if features.shape[1:] != (self._dim,):
            raise ValueError(
                f"features must have shape (rows, {self._dim}), not {tuple(features.shape)}."
            )
        weight = self._rows.weight
        if features.device != weight.device:
            raise ValueError(
                f"The features are on {features.device} and the head is on {weight.device}. Call "
                f"head.to('{features.device}')."
            )
        features = features.to(weight.dtype)
        return features if self._scale is None else self._scale * functional.normalize(features)

    def _logits(self, features: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        directions = weight if self._scale is None else functional.normalize(weight)
        # Cast back, so that under autocast only the matrix product has low precision.
        return functional.linear(features, directions).to(weight.dtype)

    def _sampled_losses(self, features: torch.Tensor, ids: Index) -> torch.Tensor:
        device = features.device
        all_ids = self._all_gather_ids(ids)
        check_not_negative(all_ids)  # after gathering, so that all ranks raise and none hangs
        classes = np.unique(all_ids)
        present = self._rows.find_or_create(classes, self._seed)
        drawn = draw_negatives(
            np.sort(present), self._negatives, len(self._rows), self._seed, self._draws
        )
        self._draws += 1
        rows = torch.from_numpy(np.concatenate([present, drawn])).to(device)
        weight = self._rows.weight.index_select(0, rows)
        if torch.is_grad_enabled():
            self._remember(rows, weight.requires_grad_())
        logits = self._logits(features, weight)
        if len(drawn):
            # Weight the negatives by the inverse of their sampling rate, so that the softmax's
            # denominator is unbiased.
            offsets = weight.new_zeros(len(rows))
            offsets[len(present) :] = math.log((len(self._rows) - len(present)) / len(drawn))
            logits += offsets
        targets = torch.from_numpy(np.searchsorted(classes, ids)).to(device)
        if self._scale is not None and self._margin:
            logits[torch.arange(len(ids), device=device), targets] -= self._scale * self._margin
        return functional.cross_entropy(logits, targets, reduction="none")

    def _exact_losses(self, features: torch.Tensor, ids: Index) -> torch.Tensor:
        check_not_negative(ids)
        rows = torch.from_numpy(self._rows.find(ids)).to(features.device)
        seen = rows >= 0
        # An unseen class has logit 0, and enters the softmax only of the rows labelled with it.
        true = features.new_zeros(len(ids))
        total = true.masked_fill(seen, -math.inf)
        for first, logits in self._all_logits(features):
            columns = (rows - first).clamp(0, logits.shape[1] - 1)
            picked = logits.gather(1, columns[:, None])[:, 0]
            true = torch.where(columns == rows - first, picked, true)
            total = torch.logaddexp(total, logits.logsumexp(1))
        return total - true

    def _all_logits(self, features: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the first row number and the logits of each block of classes."""
        size = max(_BLOCK_LOGITS // max(len(features), self._dim), 1)
        for first in range(0, len(self._rows), size):
            yield first, self._logits(features, self._rows.weight[first : first + size])

    def _remember(self, rows: torch.Tensor, weight: torch.Tensor) -> None:
        self._used.append((rows, weight))
        if len(self._used) == _MAX_CALLS_PER_STEP + 1:
            warnings.warn(
                f"SampledSoftmax was called over {_MAX_CALLS_PER_STEP} times without a step, and "
                "keeps each call's rows. Optimisers do not update it: call head.step() after "
                "backward(), or head.eval() to evaluate.",
                stacklevel=2,
            )

    def _world_size(self) -> int:
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return distributed.get_world_size(self._group) if is_distributed else 1

    def _all_gather(self, values: Index) -> Index:
        sent = torch.from_numpy(values).to(self._rows.weight.device)
        received = [torch.empty_like(sent) for _ in range(self._world_size())]
        distributed.all_gather(received, sent, self._group)
        return torch.stack(received).cpu().numpy()

    def _all_gather_ids(self, ids: Index) -> Index:
        """Return all ranks' ids, after checking that the ranks will sample the same classes."""
        if self._world_size() == 1:
            return ids
        settings = self._dim, self._negatives, float(self.lr), self._margin, self._scale, self._seed
        progress = self._draws, len(self._rows), len(self._used), torch.is_grad_enabled()
        checksum = zlib.crc32(repr((settings, progress)).encode())
        counts, checksums = self._all_gather(np.array([len(ids), checksum])).T
        if rank := np.argmax(checksums != checksums[0]):
            raise RuntimeError(
                f"The SampledSoftmax of rank {rank} differs from that of rank 0. Give all ranks "
                "the same arguments, seed included, load the same checkpoint on each, and make "
                "the same calls on each while it is in training mode."
            )
        padded = self._all_gather(np.pad(ids, (0, max(counts.max(), 1) - len(ids))))
        return np.concatenate([row[:count] for row, count in zip(padded, counts, strict=True)])

    # DistributedDataParallel broadcasts buffers at every call, so the rows are not buffers, and
    # the methods below must move, save and load them.

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        moved = fn(self._rows.weight.new_empty(0))
        self._rows.move(moved.device, torch.promote_types(moved.dtype, torch.float32))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        signed_seed = (self._seed + 2**63) % 2**64 - 2**63
        values = [torch.tensor(n) for n in (_CHECKPOINT_VERSION, signed_seed, self._draws)]
        # Cloned, since torch.save of a view would also write the spare capacity.
        values += [used.clone() for used in (self._rows.ids, self._rows.weight, self._rows.squares)]
        destination.update(zip([prefix + key for key in _CHECKPOINT_KEYS], values, strict=True))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        unexpected_keys.extend(prefix + key for key in saved if key not in _CHECKPOINT_KEYS)
        try:
            if (version := int(saved["format"])) != _CHECKPOINT_VERSION:
                raise ValueError(
                    f"it has format {version}, and this ladle reads format {_CHECKPOINT_VERSION}. "
                    "Upgrade ladle."
                )
            rows = self._rows.restored(saved)
            self._seed, self._draws = int(saved["seed"]) % 2**64, int(saved["draws"])
            self._rows, self._used = rows, []
        except KeyError:
            missing_keys.extend(prefix + key for key in _CHECKPOINT_KEYS if key not in saved)
        except ValueError as error:
            error_msgs.append(f"The checkpoint of a SampledSoftmax cannot be loaded: {error}")


def _checked_float(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}.")
    return float(value)
