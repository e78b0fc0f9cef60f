"""A module for each other library: `convert` writes what it needs, and `epochs` reads it."""

import os
from pathlib import Path

# Set here, since the libraries read them on import.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY="false",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
)


def keep_caches_in(folder: Path) -> None:
    """For processes that start from now on."""
    for name in ("HF_DATASETS_CACHE", "HF_HOME", "LITDATA_CACHE_DIR"):
        os.environ[name] = str(folder / name.lower())
