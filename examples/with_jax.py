"""Training with JAX. Every batch has the same shape, so the step compiles only once.

python examples/with_jax.py data
"""

import sys

import jax
import jax.numpy as jnp

import ladle

compilations = 0


def loss(weights, batch):
    return ((batch["x"] @ weights - batch["y"]) ** 2 * batch["_weight"]).sum()


@jax.jit
def step(weights, batch):
    global compilations
    compilations += 1  # this line runs only while JAX traces the function
    return weights - 0.05 * jax.grad(loss)(weights, batch)


ds = ladle.open(sys.argv[1])
loader = ladle.Loader(ds, batch_size=64, shuffle=True, last_batch="pad")
weights = jnp.zeros(8)
for _ in range(3):
    for batch in loader:
        weights = step(weights, batch)

rows = ds[:]
error = ((rows["x"] @ weights - rows["y"]) ** 2).mean()
print(f"mean squared error over {len(ds)} rows: {error:.4f}, compilations: {compilations}")
