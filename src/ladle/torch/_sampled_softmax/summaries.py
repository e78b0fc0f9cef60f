"""Cross-entropy over classes that are in several parts, such as blocks or shards.

A part's summary has two numbers per row: the log of its softmax denominator, and its true logit.
"""

import torch


def summary(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A target outside the columns is in another part, and its logit counts as 0 here."""
    true = logits.new_zeros(len(logits))
    if columns := logits.shape[1]:
        inside = targets.clamp(0, columns - 1)
        true = torch.where(inside == targets, logits.gather(1, inside[:, None])[:, 0], true)
    return torch.stack([logits.logsumexp(1), true], 1)


def merged(summaries: torch.Tensor) -> torch.Tensor:
    return torch.stack([summaries[..., 0].logsumexp(0), summaries[..., 1].sum(0)], 1)


def losses_of(summaries: torch.Tensor) -> torch.Tensor:
    total, true = merged(summaries).unbind(1)
    return total - true
