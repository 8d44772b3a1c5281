import importlib

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def test_the_example_lists_five_channels_with_patches_from_other_photographs(run_example):
    rows = [line for line in run_example("explain_concepts.py").splitlines() if "Channel" in line]
    assert len(rows) == 5
    assert not any("coffee" in row for row in rows)
    # The rim of the cup is round, and so are they.
    assert "coins" in rows[0]


def test_a_cats_two_most_relevant_channels_are_its_eyes_and_its_muzzle(run_example):
    example = importlib.import_module("explain_concepts")
    x = example.normalised(example.load_image("cat"))
    maps = example.find_concepts(example.load_model(), x, "layer3/1/conv1")[3]
    eyes, muzzle = np.asarray(maps[:2]).sum((2, 3))
    assert eyes[50:140].sum() > 0.8 * eyes.sum()
    assert muzzle[140:].sum() > 0.8 * muzzle.sum()
