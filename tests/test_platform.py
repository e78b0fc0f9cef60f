from pathlib import Path

import pytest

from ladle import _platform


@pytest.mark.parametrize(
    ("group", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/step/memory.high": "5000"}),
        ("0::/job/step", {"job/step/memory.high": "max", "job/memory.high": "5000"}),
        ("0::/job", {"job/memory.max": "5000", "job/memory.high": "9000"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_lowest_limit_of_a_cgroup_or_those_above_it_counts(monkeypatch, group, limits):
    files = {f"/sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    files |= {"/proc/self/cgroup": f"{group}\n", "/proc/meminfo": "MemAvailable: 100 kB\n"}

    def read_text(path):
        if str(path) not in files:
            raise FileNotFoundError(path)
        return files[str(path)]

    monkeypatch.setattr(Path, "read_text", read_text)
    assert _platform.available_memory() == 5000
