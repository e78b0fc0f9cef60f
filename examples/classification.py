"""Classifies JPEGs in a flat folder, with labels in a CSV: the ImageNet recipes, and mixup.

It first writes scikit-learn's copy of UCI's handwritten digits, by E. Alpaydin and C. Kaynak, as
JPEGs of various sizes. For photographs, use a SIZE of 224 and RandomResizedCrop's default scale.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import ladle
import ladle.torch
from ladle.transforms import CenterCrop, Normalize, RandomResizedCrop, Resize

SIZE, CLASSES, EPOCHS = 16, 10, 10


def write_data(folder):
    digits, rows = load_digits(), []
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        image = Image.fromarray(np.uint8(pixels * 15)).resize((40 + number % 7, 40 + number % 11))
        image.save(folder / f"{number}.jpg")
        rows.append((f"{number}.jpg", label))
    pd.DataFrame(rows, columns=["file", "label"]).to_csv(folder / "labels.csv", index=False)


def mixup(batch):
    """Blends each row with another. ladle.rng is new in each epoch, and the same in each run."""
    random = ladle.rng(batch)
    share, other = np.float32(random.beta(0.2, 0.2)), random.permutation(len(batch["label"]))
    images, labels = batch["image"], np.eye(CLASSES, dtype=np.float32)[batch["label"]]
    return {
        "image": share * images + (1 - share) * images[other],
        "label": share * labels + (1 - share) * labels[other],
    }


def main(folder):
    frame = pd.read_csv(folder / "labels.csv")
    images = ladle.open_images([folder / name for name in frame["file"]])
    train, val = ladle.open({"image": images, "label": frame["label"]}).split([0.8, 0.2])

    # Photographs would also get a RandomFlip(), which digits do not survive.
    normalize = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    training = [RandomResizedCrop(SIZE, scale=(0.6, 1)), normalize, mixup]
    validation = [Resize(SIZE * 8 // 7), CenterCrop(SIZE), normalize]

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(*layers, nn.LazyLinear(CLASSES))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    loader = ladle.torch.Loader(train, 64, shuffle=True, transform=training)
    for _ in range(EPOCHS):
        for batch in loader:
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            optimizer.zero_grad()

    with torch.no_grad():
        batches = ladle.torch.Loader(val, 128, transform=validation)
        right = sum((model(b["image"]).argmax(1) == b["label"]).sum().item() for b in batches)
    print(f"validation accuracy: {right / len(val):.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name))
        main(Path(name))
