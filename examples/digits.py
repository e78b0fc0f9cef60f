"""Writes scikit-learn's digits as shards of different sizes, and trains a classifier with ladle.

The data is UCI's "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import ladle

EPOCHS = 30


def scale(batch):
    return {"x": batch["x"].reshape(-1, 64) / np.float32(16), "y": batch["y"]}


with tempfile.TemporaryDirectory() as folder:
    digits = load_digits()
    for number, rows in enumerate(np.split(np.arange(1797), [402, 455, 1010, 1017, 1500]), 1):
        np.save(f"{folder}/X_{number}.npy", digits.images[rows].astype(np.uint8))
        np.save(f"{folder}/y_{number}.npy", digits.target[rows])

    ds = ladle.open({"x": f"{folder}/X_*.npy", "y": f"{folder}/y_*.npy"})
    train, test = ds.split([0.8, 0.2], seed=0)
    print(ds)

    model = MLPClassifier(random_state=0)
    loader = ladle.Loader(train, batch_size=32, shuffle=True, transform=scale)
    began = time.perf_counter()
    for _ in range(EPOCHS):
        for batch in loader:
            model.partial_fit(batch["x"], batch["y"], classes=range(10))
    seconds = time.perf_counter() - began

    held_out = scale(test[:])
    print(f"accuracy on {len(test)} held-out rows: {model.score(held_out['x'], held_out['y']):.1%}")
    print(f"training: {EPOCHS * len(train) / seconds:,.0f} rows/s")
    print(f"its last epoch, {loader.stats}")

    began = time.perf_counter()
    rows = sum(len(batch["y"]) for _ in range(EPOCHS) for batch in loader)
    print(f"loading alone: {rows / (time.perf_counter() - began):,.0f} rows/s")
