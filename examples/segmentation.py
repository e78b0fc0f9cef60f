"""Segments JPEGs that have PNG masks. An image and its mask get the same crop and flip.

It first draws its own data: red and blue shapes on a noisy background, in images of various sizes.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import ladle
import ladle.torch
from ladle.transforms import Cast, CenterCrop, Normalize, RandomFlip, RandomResizedCrop, Resize

SIZE, EPOCHS = 32, 6
COLOURS = np.array([(120, 120, 120), (190, 70, 70), (70, 70, 190)])  # of each class


def write_data(folder):
    random = np.random.default_rng(0)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(200):
        draw = ImageDraw.Draw(mask := Image.new("L", random.integers(60, 90, 2).tolist()))
        for label, shape in ((1, draw.ellipse), (2, draw.rectangle)):
            left, top = random.integers(0, 35, 2)
            shape((left, top, left + 28, top + 28), label)
        pixels = random.normal(COLOURS[np.asarray(mask)], 40).clip(0, 255)
        Image.fromarray(np.uint8(pixels)).save(folder / f"images/{number}.jpg")
        mask.save(folder / f"masks/{number}.png")


def main(folder):
    images = ladle.open_images(folder / "images")
    masks = ladle.open_images(folder / "masks", mode="mask")
    train, val = ladle.open({"image": images, "mask": masks}).split([0.8, 0.2])

    both, finish = ["image", "mask"], [Normalize(0.5, 0.25, "image"), Cast("int64", "mask")]
    training = [RandomResizedCrop(SIZE, (0.3, 1), field=both), RandomFlip(field=both), *finish]
    validation = [Resize(SIZE, both), CenterCrop(SIZE, both), *finish]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, len(COLOURS), 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    loader = ladle.torch.Loader(train, 16, shuffle=True, transform=training)
    for _ in range(EPOCHS):
        for batch in loader:
            nn.functional.cross_entropy(model(batch["image"]), batch["mask"]).backward()
            optimizer.step()
            optimizer.zero_grad()

    batch = ladle.torch.Loader(val, len(val), transform=validation)[0]
    predicted = model(batch["image"]).argmax(1)
    pairs = [(predicted == label, batch["mask"] == label) for label in range(len(COLOURS))]
    print(f"mean IoU: {np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs]):.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        write_data(Path(name))
        main(Path(name))
