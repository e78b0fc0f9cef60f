"""Writes a small regression dataset for the framework examples.

python examples/make_data.py data
"""

import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
generator = np.random.default_rng(0)
for number, rows in enumerate([400, 250, 375]):  # at batch size 64, the last batch has one row
    x = generator.normal(size=(rows, 8)).astype(np.float32)
    np.savez(folder / f"{number}.npz", x=x, y=x @ np.linspace(-1, 1, 8, dtype=np.float32))
