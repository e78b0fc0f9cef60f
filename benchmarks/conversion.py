"""What a rival must write before its first batch."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.rows import Arrays, extract_archive, mapped_shards
from benchmarks.workloads import Workload

Conversion = Callable[[Workload, Path, Path], object]


def extract(workload: Workload, folder: Path, scratch: Path) -> None:
    """For rivals that read .npy files in place, but cannot map an archive's members."""
    extract_archive(folder, scratch)


def converted_once(write: Callable[[Workload, list[Arrays], Path], None]) -> Conversion:
    """A rival's settings share one scratch folder, and so one copy of the data."""

    @functools.wraps(write)
    def convert(workload: Workload, folder: Path, scratch: Path) -> None:
        if not (done := scratch / "converted").exists():
            scratch.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=scratch) as extracted:
                write(workload, mapped_shards(folder, Path(extracted)), scratch)
            done.touch()

    return convert


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
