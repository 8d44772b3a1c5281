from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest

from layerkit.relevance.plots import plot_heatmap, plot_series, plot_slices, tokens_html
from tests.support import assert_close, normal

RED, WHITE, BLUE = [255, 0, 0], [255, 255, 255], [0, 0, 255]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def colour_at(ax, x, y):
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())
    column, row = ax.transData.transform((x, y)).astype(int)
    return pixels[len(pixels) - row, column, :3].astype(int)


def test_heatmap_is_centred_on_zero():
    relevance = np.array([[[3.0, 1.0], [0.0, 0.0]], [[-2.0, -2.0], [1.0, 1.0]]])
    ax = plot_heatmap(relevance, limit=4).axes[0]
    colours = [colour_at(ax, x, y) for y in range(2) for x in range(2)]
    np.testing.assert_allclose(colours, [RED, WHITE, BLUE, [255, 127, 127]], atol=2)


def test_the_image_shows_where_there_is_no_relevance():
    ax = plot_heatmap(np.array([[0.0, 0.0], [5.0, -5.0]]), np.array([[9, 700], [9, 700]])).axes[0]
    colours = [colour_at(ax, x, y) for y in range(2) for x in range(2)]
    np.testing.assert_allclose(colours, [[0, 0, 0], WHITE, RED, BLUE], atol=2)


def test_no_relevance_is_white():
    np.testing.assert_allclose(
        colour_at(plot_heatmap(np.zeros((2, 2))).axes[0], 0, 0), WHITE, atol=2
    )


def test_slices_meet_at_the_peak():
    relevance = np.zeros((4, 5, 6, 1))
    relevance[1, 2, 3] = -1
    axes = plot_slices(relevance, normal((4, 5, 6)), spacing=(3, 1, 1)).axes[:3]
    for ax, place in zip(axes, [(2, 3), (1, 3), (1, 2)], strict=True):
        np.testing.assert_allclose(colour_at(ax, *place), BLUE, atol=2)
    assert [ax.get_aspect() for ax in axes] == [1, 1 / 3, 1 / 3]


def test_series_has_a_row_for_each_feature():
    relevance = np.zeros((6, 2))
    relevance[4, 1] = 2
    _, ax = plt.subplots()
    plot_series(relevance, np.arange(12).reshape(6, 2), feature_names=["a", "b"], ax=ax)
    np.testing.assert_allclose(colour_at(ax, 4, 1.3), RED, atol=2)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), np.linspace(1.4, 0.6, 6))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]


def test_tokens_stay_text():
    tokens = ["<script>", 'a&"b', "naïve"]
    page = tokens_html(tokens, np.array([2.0, 0.0, -2.0]))
    spans = list(ElementTree.fromstring(page._repr_html_()))
    assert [span.text for span in spans] == tokens
    assert [span.get("title") for span in spans] == ["2", "0", "-2"]
    assert [span.get("style")[11:18] for span in spans] == ["#ff4c4c", "#fffefe", "#4c4cff"]


def drawn(figure):
    axes = figure.axes[:-1]
    images = [np.asarray(image.get_array()) for ax in axes for image in ax.images]
    return images + [line.get_ydata() for ax in axes for line in ax.lines]


@pytest.mark.parametrize(
    ("plot", "shape"),
    [(plot_heatmap, (6, 7, 3)), (plot_slices, (5, 5, 5, 5)), (plot_series, (9, 2))],
)
def test_channels_first_draws_the_same(plot, shape):
    arrays = normal(shape, shape)
    first = [np.moveaxis(array, -1, 0) for array in arrays]
    assert_close(drawn(plot(*first, channel_axis=0)), drawn(plot(*arrays)))


def test_the_channels_are_found_where_the_other_arguments_show_them():
    relevance, image = normal((6, 7, 3), (6, 7, 3))
    expected = drawn(plot_heatmap(relevance, image))
    for picture in (image, image.mean(-1), image.mean(-1)[None]):
        assert_close(drawn(plot_heatmap(np.moveaxis(relevance, -1, 0), picture)), expected)
    assert_close(drawn(plot_series(image[0].T, feature_names="abc")), [image[0].T])
    assert tokens_html(list("abc"), image[0], channel_axis=0) == tokens_html(
        list("abc"), image[0].T
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("plot", "shape"), [(plot_heatmap, (64, 7, 8)), (plot_series, (8, 99))])
def test_a_doubtful_shape_warns_unless_the_axis_is_given(plot, shape):
    with pytest.warns(UserWarning, match="channel_axis=0") as caught:
        plot(np.ones(shape))
    assert caught[0].filename == __file__
    plot(np.ones(shape), channel_axis=-1)
    plot(np.moveaxis(np.ones(shape), 0, -1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_heatmap(np.ones((3, 8, 8))), "channel_axis=0"),
        (lambda: plot_heatmap(np.ones((3, 8, 9)), np.ones((3, 8, 9))), "channel_axis=0"),
        (lambda: plot_heatmap(np.ones((3, 8, 8)), channel_axis=1), "has no batch axis"),
        (lambda: plot_slices(np.ones((2, 8, 8, 8))), r"\(C, D, H, W\).*channel_axis=0"),
        (lambda: tokens_html(["a", "b"], np.ones((5, 2))), "channel_axis=0"),
        (lambda: plot_heatmap(np.ones((2, 4, 4, 3))), r"pass relevance\[0\]"),
        (lambda: plot_heatmap(np.ones((1, 4, 4))), r"pass relevance\[0\]"),
        (lambda: plot_heatmap(np.ones((4, 4)), np.ones((5, 4))), "image has shape"),
        (lambda: plot_heatmap(np.full((2, 2), np.nan)), "4 entries that are not finite"),
        (lambda: plot_heatmap(np.ones((2, 2)), limit=0), "limit is 0"),
        (lambda: plot_slices(np.ones((2, 2, 2)), center=(0, 0, 2)), "center is"),
        (lambda: plot_slices(np.ones((2, 2, 2)), spacing=(1, 0, 1)), "spacing is"),
        (lambda: plot_series(np.ones((4, 2)), feature_names=["a"]), "one name for each"),
        (lambda: plot_series(np.ones((4, 2)), np.ones((2, 4))), "series has shape"),
        (lambda: tokens_html(["a"], np.ones(2)), "one string for each"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
