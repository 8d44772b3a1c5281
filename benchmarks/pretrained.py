"""The pretrained models and the inputs on which `faithfulness.py` judges explanations.

The inputs were fixed before any was scored. Do not swap one for a better score.
"""

from typing import Any, NamedTuple

import numpy as np
import skimage.data
from flax import nnx
from PIL import Image, ImageOps

from benchmarks import vit
from examples import explain_image, explain_next_word, explain_sentiment

SIZE, PATCH = 224, 16
# scikit-image's sharp photographs of people and things that are free of copyright restrictions.
PHOTOGRAPHS = ["astronaut", "camera", "cat", "coffee", "coins", "rocket"]
REVIEWS = [
    "A charming story, told with wit and real affection.",
    "The script is lazy and the jokes fall flat.",
    "I loved every minute of this gentle comedy.",
    "Two hours of noise, and not one good idea.",
    "The young actors give superb, moving performances.",
    "A tedious sequel that nobody asked for.",
    "It looks cheap, yet it is oddly delightful.",
    "The music is lovely, but the story is a mess.",
    "One of the best thrillers of the year.",
    "I was bored long before the end.",
    "Her first film is smart, tender and very funny.",
    "The dialogue is clumsy and the ending makes no sense.",
]
PROMPTS = [
    "The Statue of Liberty stands in New",
    "I would like a cup of",
    "The children played in the park until the sun went",
    "Thank you very much for your",
    "The war ended in 1945, and the soldiers came",
    "She opened the door and turned on the",
    "The film was shot in Los",
    "One, two, three, four,",
    "The patient was taken by ambulance to the",
    "He studied physics at the University",
    "For more information, please visit our",
    "The judge sentenced him to ten years in",
]


class Task(NamedTuple):
    """A model, its arguments, and the options that `rank_rules` gets for it."""

    model: nnx.Module
    inputs: tuple[np.ndarray, ...]
    options: dict[str, Any]


def photographs() -> np.ndarray:
    """`(N, 224, 224, 3)`, from 0 to 1."""
    images = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    return np.float32([ImageOps.fit(image, (SIZE, SIZE)) for image in images]) / 255


def image_task(model: nnx.Module, images: np.ndarray) -> Task:
    """The images are normalised, so zero gives a patch the mean colour."""
    return Task(model, (images,), {"patch_size": PATCH})


def resnet18() -> Task:
    images = (photographs() - explain_image.MEAN) / explain_image.DEVIATION
    return image_task(explain_image.load_model(), images)


def vit_b16() -> Task:
    return image_task(vit.load_model(), (photographs() - vit.MEAN) / vit.DEVIATION)


def distilbert() -> Task:
    vocabulary = explain_sentiment.load_vocabulary()
    tokens, mask = explain_sentiment.tokenize(REVIEWS, vocabulary)
    words = mask & ~np.isin(tokens, [vocabulary.index("[CLS]"), vocabulary.index("[SEP]")])
    return Task(explain_sentiment.load_model(), (tokens, mask), {"removable": words})


def distilgpt2() -> Task:
    tokens, lengths = explain_next_word.tokenize(PROMPTS, explain_next_word.load_tokenizer())
    words = np.arange(tokens.shape[1]) < lengths[:, None]
    return Task(explain_next_word.load_model(), (tokens, lengths), {"removable": words})


TASKS = {"resnet18": resnet18, "distilbert": distilbert, "distilgpt2": distilgpt2, "vit": vit_b16}
