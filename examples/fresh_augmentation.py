"""Caching augmented batches in a list freezes the augmentation. Indexing a loader does not.

The images are scikit-learn's copy of UCI's handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits

import ladle
import ladle.torch
from ladle.transforms import Normalize, RandomCrop

EPOCHS, SEEDS = 100, 3

digits = load_digits()
ds = ladle.open({"image": digits.images.astype(np.float32), "label": digits.target})
train, test = ds.split([0.25, 0.75])
normalize = Normalize(5, 6)


def accuracy(frozen, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Flatten(), torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    transform = [RandomCrop(8, padding=1), normalize]
    loader = ladle.torch.Loader(train, 64, shuffle=True, seed=seed, transform=transform)
    kept = list(loader)
    for epoch in range(EPOCHS):
        for step in torch.randperm(len(loader)).tolist():
            batch = kept[step] if frozen else loader.batch(step, epoch=epoch)
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    held_out = ladle.torch.Loader(test, len(test), transform=normalize)[0]
    return (model(held_out["image"]).argmax(1) == held_out["label"]).float().mean().item()


torch.set_num_threads(1)
for name in ("frozen", "fresh"):
    scores = [accuracy(name == "frozen", seed) for seed in range(SEEDS)]
    print(
        f"{name}: {np.mean(scores):.1%} ({min(scores):.1%} to {max(scores):.1%} over {SEEDS} seeds)"
    )
