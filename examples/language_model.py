"""A tiny language model on a mixture of two token files: three parts code to one part prose."""

import argparse
import inspect
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import ladle
import ladle.torch

CONTEXT = 32


class Model(torch.nn.Module):
    """Predicts each byte from the four before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(256, 24)
        self.look_back = torch.nn.Conv1d(24, 128, 4, padding=3)
        self.predict = torch.nn.Conv1d(128, 256, 1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.look_back(self.embed(tokens).mT)[..., : tokens.shape[1]]
        return self.predict(hidden.relu())


def main(folder: Path) -> None:
    # Two corpora that come with Python, tokenised as bytes.
    texts = {"code": inspect.getsource(argparse), "prose": "".join(topics.values())}
    for name, text in texts.items():
        np.frombuffer(text.encode(), np.uint8).astype(np.uint16).tofile(folder / f"{name}.bin")

    # One more token than the context, since the targets are the inputs shifted by one.
    code, prose = (
        ladle.open(folder / f"{name}.bin", dtype="uint16", shape=()).windows(CONTEXT + 1, CONTEXT)
        for name in texts
    )
    mixture = ladle.mix([code, prose], weights=[3, 1], length=4096)
    loader = ladle.torch.Loader(mixture, 64, shuffle=True, transform=ladle.transforms.Cast("int64"))

    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        total, from_code = 0.0, 0
        for batch in loader:
            tokens = batch["data"]
            loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
            from_code += int((batch["_index"] < len(code)).sum())
        print(
            f"epoch {epoch}: loss {total / len(loader):.2f}, {from_code} of 4096 windows are code"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
