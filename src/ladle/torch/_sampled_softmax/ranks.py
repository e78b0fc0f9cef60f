"""What ranks exchange to keep their heads identical."""

import numpy as np
import torch
import torch.distributed as distributed

from ladle._arrays import Index


def world_size(group: "distributed.ProcessGroup | None") -> int:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(group)
    return 1


def all_gather_ids(
    ids: Index, fingerprint: int, device: torch.device, group: "distributed.ProcessGroup | None"
) -> Index:
    """All ranks' ids, once it is certain that they are about to draw the same classes."""
    if world_size(group) == 1:
        return ids
    counts, fingerprints = _all_gather(np.array([len(ids), fingerprint]), device, group).T
    if (fingerprints != fingerprints[0]).any():
        raise RuntimeError(
            f"The SampledSoftmax of rank {np.argmax(fingerprints != fingerprints[0])} differs from "
            "that of rank 0. Give all ranks the same arguments, seed included, load the same "
            "checkpoint on each, and make the same calls on each while it is in training mode."
        )
    padded = _all_gather(np.pad(ids, (0, max(counts.max(), 1) - len(ids))), device, group)
    return np.concatenate([row[:count] for row, count in zip(padded, counts, strict=True)])


def average(gradient: torch.Tensor, group: "distributed.ProcessGroup | None") -> None:
    if (size := world_size(group)) > 1:
        distributed.all_reduce(gradient, group=group)
        gradient /= size


def _all_gather(
    values: Index, device: torch.device, group: "distributed.ProcessGroup | None"
) -> Index:
    sent = torch.from_numpy(values).to(device)
    received = [torch.empty_like(sent) for _ in range(world_size(group))]
    distributed.all_gather(received, sent, group)
    return torch.stack(received).cpu().numpy()
