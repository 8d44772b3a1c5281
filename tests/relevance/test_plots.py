import itertools
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from layerkit.relevance.plots import planes, plot_heatmap, plot_series, plot_slices, tokens_html
from tests.support import assert_close, normal

RED, WHITE, BLUE = [255, 0, 0], [255, 255, 255], [0, 0, 255]
CUBE = np.ones((2, 2, 2))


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


def test_every_orientation_is_cut_as_nibabels_canonical_one():
    volume = normal((4, 5, 6))
    canonical = nib.Nifti1Image(volume, nib.affines.from_matvec(np.diag([0.7, 1, 3]), [-9, 2, 5]))
    expected = [volume[1].T, volume[:, 3].T, volume[:, :, 2].T]
    for order in itertools.permutations(range(3)):
        for signs in itertools.product([1, -1], repeat=3):
            stored = canonical.as_reoriented(np.transpose([order, signs]))
            data = stored.get_fdata()
            center = tuple(np.argwhere(data == volume[1, 3, 2])[0])
            views = planes.along_body(data.shape, center, stored.affine, radiological=False)
            for view, values in zip(views, expected, strict=True):
                np.testing.assert_array_equal(view.cut(data), values)
            assert [view.title for view in views] == ["x = −8.3", "y = 5", "z = 11"]
            assert_close(
                np.array([view.pixel for view in views]), np.array([[1, 3], [0.7, 3], [0.7, 1]])
            )


def oblique_affine(seed):
    """Turned at random, anisotropic and sheared, and mirrored if the seed is odd."""
    linear = np.array([[(-1) ** seed, 0.2, 0], [0, 1.5, 0], [0, 0, 3]])
    return nib.affines.from_matvec(Rotation.random(None, seed).as_matrix() @ linear, [7, -3, 20])


@pytest.mark.parametrize("seed", range(6))
def test_an_oblique_volume_is_cut_along_the_body_and_to_scale(seed):
    affine, shape, center = oblique_affine(seed), (20, 14, 8), (9, 6, 4)
    places = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    for axis, view in enumerate(planes.along_body(shape, center, affine, radiological=False)):
        inner = ((view.voxels >= 0) & (view.voxels <= np.reshape(shape, (3, 1, 1)) - 1)).all(0)
        shown = np.stack([view.cut(places[..., each])[inner] for each in range(3)], -1)
        on_paper = np.argwhere(inner)[:, ::-1] * view.pixel
        assert inner.sum() > 20
        np.testing.assert_allclose(shown[:, axis], places[center][axis], atol=1e-3)
        assert np.ptp(np.delete(shown, axis, 1) - on_paper, axis=0).max() < 1e-3


@pytest.mark.parametrize(("seed", "radiological"), [(0, False), (1, False), (2, True), (3, True)])
def test_the_left_of_the_body_is_drawn_beside_the_letter_l(seed, radiological):
    affine, shape, center = oblique_affine(seed), (20, 14, 8), (9, 6, 4)
    places = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    is_left = places[..., 0] < places[center][0]
    figure = plot_slices(
        2.0 * is_left - 1, affine=affine, center=center, radiological=radiological, region=is_left
    )
    sides = "RL" if radiological else "LR"
    letters = [sorted(ax.texts, key=lambda text: text.get_position()) for ax in figure.axes[:3]]
    assert ["".join(text.get_text() for text in each) for each in letters] == ["PA", sides, sides]
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[..., :3].astype(int)
    for ax in figure.axes[1:3]:
        panel = pixels[:, int(ax.bbox.x0) : int(ax.bbox.x1)]
        red, blue = (np.nonzero(np.abs(panel - c).max(-1) < 9)[1].mean() for c in (RED, BLUE))
        assert (red > blue) == radiological
    scales = [ax.bbox.height / np.ptp(ax.get_ylim()) for ax in figure.axes[:2]]
    assert scales[0] == pytest.approx(scales[1], rel=0.02)


def test_a_region_is_outlined_along_the_edges_of_its_voxels():
    region = np.zeros((3, 3, 3, 1), int)
    region[0, 1, 1], region[1, 1, 1] = 1, 2
    axial = plot_slices(np.ones((3, 3, 3)), region=region, center=1).axes[2]
    edges = {tuple(edge.mean(0)) for edge in axial.collections[0].get_segments()}
    assert edges == {(-0.5, 1), (0.5, 1), (1.5, 1), (0, 0.5), (1, 0.5), (0, 1.5), (1, 1.5)}
    assert not axial.texts


def test_a_long_recording_keeps_single_steps_and_every_name_in_sight():
    relevance, names = np.zeros((64, 2000)), [f"EEG {index}" for index in range(64)]
    spikes = {row: 31 * row + 9 for row in range(64)}
    relevance[list(spikes), list(spikes.values())] = 1
    figure = plot_series(relevance, sampling_rate=250, start_time=-1, feature_names=names)
    ax = figure.axes[0]
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())[::-1, :, :3].astype(int)
    for row, step in spikes.items():
        x, y = ax.transData.transform((step / 250 - 1, row)).astype(int)
        assert np.abs(pixels[y, x - 2 : x + 3] - RED).max(-1).min() <= 2
    labels = ax.get_yticklabels()
    assert [label.get_text() for label in labels] == names
    lines = [ax.transData.transform((0, row))[1] * 72 / figure.dpi for row in (0, 1)]
    assert 8 <= labels[0].get_fontsize() <= lines[0] - lines[1]
    assert ax.get_xlim() == pytest.approx((-1.002, 6.998))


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
        (lambda: plot_slices(CUBE, affine=np.eye(3)), r"affine has shape \(3, 3\)"),
        (lambda: plot_slices(CUBE, affine=np.diag([1, 0, 1, 1])), "singular"),
        (lambda: plot_slices(CUBE, affine=np.eye(4) + np.eye(4, k=-3)), "end in the row"),
        (lambda: plot_slices(CUBE, affine=np.diag([1, np.nan, 1, 1])), "must be finite"),
        (lambda: plot_slices(CUBE, affine=np.eye(4), spacing=(1, 1, 1)), "Pass only affine"),
        (lambda: plot_slices(CUBE, radiological=True), "Pass affine too"),
        (lambda: plot_slices(CUBE, region=CUBE[0]), r"region has shape \(2, 2\)"),
        (lambda: plot_slices(CUBE, region=CUBE / 4), "region > 0.5"),
        (lambda: plot_series(np.ones(4), sampling_rate=0), "sampling_rate is 0"),
        (lambda: plot_series(np.ones((4, 2)), feature_names=["a"]), "one name for each"),
        (lambda: plot_series(np.ones((4, 2)), np.ones((2, 4))), "series has shape"),
        (lambda: tokens_html(["a"], np.ones(2)), "one string for each"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
