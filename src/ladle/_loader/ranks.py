"""Finds this process's rank and the world size."""

import os
import sys
import warnings
from typing import Any

from ladle._platform import local_ranks

# The world size and rank variables of launchers that do not set RANK.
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
_LONE_RANKS = ("RANK", "LOCAL_RANK", "PMIX_RANK", "PALS_RANKID")  # may lack a world size


RankAndSize = tuple[int, int]


def find_ranks(rank: int | None, world_size: int | None) -> RankAndSize:
    """Fills in missing arguments from the process group, or else from the environment."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _from_process_group() or _from_environment() or (0, 1)
        if world_size not in (None, found_size):
            raise ValueError(
                f"world_size={world_size} needs rank= as well, since the world size from the "
                f"process group, or from RANK and WORLD_SIZE, is {found_size}."
            )
        rank, world_size = found_rank if rank is None else rank, found_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}.")
    return rank, world_size


def _from_process_group() -> RankAndSize | None:
    distributed = sys.modules.get("torch.distributed")  # no group exists unless it is imported
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return distributed.get_rank(), distributed.get_world_size()


def shared_store(world_size: int) -> Any:
    """The process group's key-value store, if it can have that many ranks. Otherwise None."""
    found = _from_process_group()
    if found is None or found[1] < world_size:
        return None
    distributed = sys.modules["torch.distributed"]
    if distributed.get_backend() in ("mpi", "fake"):  # theirs does not work
        return None
    return distributed.distributed_c10d._get_default_store()


def are_on_one_machine(world_size: int) -> bool:
    """Whether the launcher says so. `world_size` may count only some of the job's ranks."""
    return world_size <= local_ranks() and os.environ.get("WORLD_SIZE") == str(local_ranks())


def _from_environment() -> RankAndSize | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not world_size:
        _warn_of_other_ranks()
    if not world_size or world_size == "1":
        return None
    if not rank:  # Lightning's launcher does not set RANK before the process group exists
        warnings.warn(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group yet, "
            "so for now this process gets all rows. Pass rank= and world_size= to be explicit.",
            stacklevel=2,
        )
        return None
    if not (rank.isdecimal() and world_size.isdecimal()):
        raise ValueError(f"RANK and WORLD_SIZE must be numbers, not {rank!r} and {world_size!r}.")
    return int(rank), int(world_size)


def _warn_of_other_ranks() -> None:
    """Only a warning, since the processes may be independent runs that each want all rows."""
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
