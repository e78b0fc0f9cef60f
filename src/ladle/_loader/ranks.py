"""Which rank this process is, and of how many."""

import os
import sys
import warnings
from typing import NamedTuple

# How launchers that set no RANK give the number of processes, and each one's own.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "HOROVOD_SIZE": "HOROVOD_RANK",
    "JSM_NAMESPACE_SIZE": "JSM_NAMESPACE_RANK",
    "FLUX_JOB_SIZE": "FLUX_TASK_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",  # before the job's count, since a step may use fewer
    "SLURM_NTASKS": "SLURM_PROCID",
}
_LONE_RANKS = ("RANK", "LOCAL_RANK", "PMIX_RANK", "PALS_RANKID")  # which may come with no count


class Ranks(NamedTuple):
    rank: int
    world_size: int


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """What was given, completed from the process group or else the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found = _from_process_group() or _from_environment() or Ranks(0, 1)
        if world_size not in (None, found.world_size):
            raise ValueError(
                f"world_size={world_size} needs rank= as well, since this process is not one of "
                f"{world_size} by its process group or by RANK and WORLD_SIZE."
            )
        rank, world_size = found.rank if rank is None else rank, found.world_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return Ranks(rank, world_size)


def _from_process_group() -> Ranks | None:
    distributed = sys.modules.get("torch.distributed")  # no group exists unless it is imported
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return Ranks(distributed.get_rank(), distributed.get_world_size())


def _from_environment() -> Ranks | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size:
        _warn_of_other_ranks()
    if not world_size or world_size == "1":
        return None
    if not rank:  # Lightning's launcher leaves it so until the group is up
        warnings.warn(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group yet, "
            "so for now this process gets all rows. Pass rank= and world_size= to be explicit.",
            stacklevel=2,
        )
        return None
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(f"RANK and WORLD_SIZE must be numbers, not {rank!r} and {world_size!r}.")
    return Ranks(int(rank), int(world_size))


def _warn_of_other_ranks() -> None:
    """Only a warning, since such processes may as well be separate runs, each of all rows."""
    size = next(filter(os.environ.get, _LAUNCHERS), None)
    if size is not None and os.environ[size] != "1":
        sign = size
        fix = f'rank=int(os.environ["{_LAUNCHERS[size]}"]) and world_size=int(os.environ["{size}"])'
    elif lone := [name for name in _LONE_RANKS if os.environ.get(name, "") not in ("", "0", "-1")]:
        sign, fix = lone[0], "rank= and world_size="
    else:
        return
    warnings.warn(
        f"{sign} is {os.environ[sign]}, so this looks like one of several ranks, but with no "
        "process group, and without RANK and WORLD_SIZE, each of them gets all rows. Call "
        f"torch.distributed.init_process_group first, or pass {fix}. If all rows are wanted here, "
        "pass world_size=1.",
        stacklevel=2,
    )
