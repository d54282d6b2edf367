import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from jaxclf import SVC, KNeighborsClassifier
from jaxclf.plot import decision_boundary


@pytest.fixture
def ax():
    return Figure().subplots()


def test_regions_are_the_predictions_and_every_point_is_drawn(make, blobs, ax):
    X, y = blobs[0][:, :2], np.array(["a", "b", "c"])[blobs[1]]
    estimator = make().fit(X, y)
    display = decision_boundary(estimator, jnp.asarray(X), y, ax=ax, resolution=8)
    grid = np.column_stack([display.xx0.ravel(), display.xx1.ravel()])
    assert_array_equal(estimator.classes_[display.response.ravel()], estimator.predict(grid))
    drawn = {points.get_label(): points.get_offsets() for points in ax.collections}
    for label in "abc":
        assert_array_equal(drawn[label], X[y == label])
    assert ("support vector" in drawn) == type(estimator).__name__.startswith("SVC")


def test_an_svc_shows_its_support_vectors_and_margins(blobs, ax):
    X, y = blobs[0][:, :2], blobs[1] == 0
    svc = SVC(kernel="linear").fit(X, y)
    decision_boundary(svc, X, y, ax=ax, resolution=8)
    (rings,) = (points for points in ax.collections if points.get_label() == "support vector")
    assert_array_equal(rings.get_offsets(), svc.support_vectors_)
    (lines,) = (artist for artist in ax.collections if isinstance(artist, ContourSet))
    for level, line in zip([-1, 0, 1], lines.get_paths(), strict=True):
        assert_allclose(svc.decision_function(line.vertices), level, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_columns_name_the_axes_and_keep_their_own_scales(blobs, ax, library):
    frame = pytest.importorskip(library).DataFrame
    X = frame({"tiny": blobs[0][:, 0] / 1e4, "huge": blobs[0][:, 1] * 1e4})
    decision_boundary(KNeighborsClassifier().fit(X, blobs[1]), X, blobs[1], ax=ax, resolution=8)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("tiny", "huge")
    assert np.ptp(ax.get_xlim()) < 2 * np.ptp(X["tiny"].to_numpy())


def test_other_widths_and_unknown_labels_are_refused(blobs, ax):
    X, y = blobs
    with pytest.raises(ValueError, match="X has 4"):
        decision_boundary(KNeighborsClassifier().fit(X, y), X, y, ax=ax)
    with pytest.raises(ValueError, match="not fitted on"):
        decision_boundary(KNeighborsClassifier().fit(X[:, :2], y), X[:, :2], y + 1, ax=ax)
