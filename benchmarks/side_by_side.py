"""Whether a map tells classes apart, where two photographs lie side by side."""

import jax
import numpy as np

from benchmarks.pretrained import PATCH, SIZE, Task
from layerkit.relevance import explain, relevance_mass


@jax.jit
def _share(model, pair: jax.Array, classes: jax.Array) -> jax.Array:
    relevance = jax.vmap(lambda target: explain(model, pair[None], target=target).relevance[0])
    count = SIZE // PATCH
    patches = relevance(classes).reshape(2, count, PATCH, count, -1).sum((2, 4))
    is_left = np.broadcast_to(np.arange(count) < count // 2, (count, count))
    return relevance_mass(patches, np.stack([is_left, ~is_left]))


def shares(task: Task) -> np.ndarray:
    """The part of each map's positive relevance, summed by patch, on its class's photograph.

    Each photograph is squeezed to half its width, and put left of the next. Its class is the one
    that the model gives it alone. A map that ignores the class scores 0.5 on average.
    """
    (images,) = task.inputs
    classes = np.asarray(jax.jit(lambda model, x: model(x).argmax(-1))(task.model, images))
    halves = images.reshape(-1, SIZE, SIZE // 2, 2, 3).mean(3)
    pairs = [[index, (index + 1) % len(images)] for index in range(len(images))]
    return np.ravel([_share(task.model, np.hstack(halves[two]), classes[two]) for two in pairs])
