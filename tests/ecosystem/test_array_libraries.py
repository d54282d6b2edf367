import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxclf import KNeighborsClassifier
from jaxclf.estimators import _arrays

NAMES = list("abcd")
DTYPES = ["float16", "float32", ">f8", "longdouble", "uint8", "int8", "int64", "uint64", "object"]


def tensor(X, dtype="float32", **options):
    torch = pytest.importorskip("torch")
    return torch.tensor(X, dtype=getattr(torch, dtype), **options)


def with_duplicate_entries(X):
    half = sparse.csr_array(X / 2)
    parts = np.repeat(half.data, 2), np.repeat(half.indices, 2), 2 * half.indptr
    return sparse.csr_array(parts, shape=X.shape)


class BareDLPack:
    """An array of a library that we know nothing else about."""

    def __init__(self, X):
        array = np.array(X)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class StandardArray(BareDLPack):
    """The same, with the array API standard's way to make arrays."""

    __name__ = "its own namespace"
    device = "its device"

    def __array_namespace__(self, api_version=None):
        return self

    def asarray(self, values, device):
        assert device == self.device
        return StandardArray(values)


GIVE_NUMPY = {
    **{dtype: lambda X, dtype=dtype: X.astype(dtype) for dtype in DTYPES},
    "bfloat16": lambda X: X.astype(jnp.bfloat16),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "list": np.ndarray.tolist,
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES).astype({"a": "Int64", "b": "float32"}),
    "polars": lambda X: pytest.importorskip("polars").DataFrame(X, NAMES).cast({"a": int}),
    "csr": sparse.csr_matrix,
    "csc": lambda X: sparse.csc_array(X.astype(np.int32)),
    "csr with duplicates": with_duplicate_entries,
    "dlpack": BareDLPack,
}
GIVE_THEIR_OWN = {
    "jax": jnp.asarray,
    "jax bfloat16": lambda X: jnp.asarray(X, jnp.bfloat16),
    "jax int32": lambda X: jnp.asarray(X, jnp.int32),
    "torch": tensor,
    "torch bfloat16": lambda X: tensor(X, "bfloat16"),
    "torch requires_grad": lambda X: tensor(X, "float64", requires_grad=True) * 1,
    "torch transposed": lambda X: tensor(X.T.copy()).T,
    "array api": StandardArray,
}


@pytest.mark.parametrize("kind", GIVE_NUMPY | GIVE_THEIR_OWN)
def test_every_container_gives_the_same_model(make, fitted, blobs, scores, kind):
    X, y = blobs
    data = (GIVE_NUMPY | GIVE_THEIR_OWN)[kind](X)
    estimator = make().fit(data, y)
    labels, values = estimator.predict(data), scores(estimator, data)
    assert type(labels) is type(values) is (np.ndarray if kind in GIVE_NUMPY else type(data))
    assert_array_equal(_arrays.to_host(labels), fitted.predict(X))
    assert_allclose(_arrays.to_host(values), scores(fitted, X), atol=2e-3)


def test_memory_mapped_rows(make, fitted, blobs, scores, tmp_path):
    X, y = blobs
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_array_equal(scores(make().fit(mapped, y), mapped), scores(fitted, X))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_feature_names_are_kept_and_checked(make, blobs, library):
    X, y = blobs
    table = pytest.importorskip(library).DataFrame(dict(zip(NAMES, X.T, strict=True)))
    estimator = make().fit(table, y)
    assert estimator.feature_names_in_.tolist() == NAMES
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(table[NAMES[::-1]])


@pytest.mark.parametrize("convert", [jnp.asarray, tensor], ids=["jax", "torch"])
def test_labels_weights_and_neighbours_in_the_callers_library(make, fitted, blobs, convert):
    X, y = map(convert, blobs)
    score = make().fit(X, y).score(X, y, sample_weight=convert(np.ones(len(y))))
    assert score == fitted.score(*blobs)
    if hasattr(fitted, "kneighbors"):
        for found, expected in zip(
            fitted.kneighbors(X=X), fitted.kneighbors(blobs[0]), strict=True
        ):
            assert type(found) is type(X)
            assert found.device == X.device
            assert_allclose(found, expected, rtol=1e-6)
        assert sparse.issparse(fitted.kneighbors_graph(X))


@pytest.mark.parametrize("classes", [["a", "b", "c"], [0, 2**40, 2**41], [0.0, 1.0, 2.0**24 + 1]])
def test_labels_that_jax_cannot_hold_come_back_in_numpy(blobs, classes):
    X, y = blobs
    estimator = KNeighborsClassifier().fit(X, np.array(classes)[y])
    labels = estimator.predict(jnp.asarray(X))
    assert isinstance(labels, np.ndarray)
    assert_array_equal(labels, estimator.predict(X))


@pytest.mark.parametrize("host_memory", [_arrays.HOST_MEMORY, ()], ids=["host", "accelerator"])
def test_answers_go_to_the_devices_of_the_queries(fitted, blobs, monkeypatch, host_memory):
    monkeypatch.setattr(_arrays, "HOST_MEMORY", host_memory)
    devices = jax.devices("cpu")
    by_column = NamedSharding(Mesh(devices[:2], "columns"), PartitionSpec(None, "columns"))
    for place in devices[1], by_column:
        queries = jax.device_put(blobs[0], place)
        labels = fitted.predict(queries)
        assert labels.devices() == queries.devices()
        assert_array_equal(labels, fitted.predict(blobs[0]))


class TestQueriesOnAnAccelerator:
    """The CPU stands in for one."""

    @pytest.fixture(autouse=True)
    def _no_memory_is_the_hosts(self, monkeypatch):
        monkeypatch.setattr(_arrays, "HOST_MEMORY", ())

    @pytest.mark.parametrize("kind", ["jax", "jax bfloat16", "jax int32", "torch requires_grad"])
    def test_reach_the_driver_as_jax_arrays(self, fitted, blobs, scores, kind):
        X = blobs[0]
        data = GIVE_THEIR_OWN[kind](X)
        assert isinstance(fitted._check_queries(data), jax.Array)
        assert_array_equal(fitted.predict(data), fitted.predict(X))
        assert_allclose(scores(fitted, data), scores(fitted, X), atol=1e-5)

    @pytest.mark.parametrize(
        ("queries", "cause"),
        [
            (np.full((2, 4), np.nan), "NaN"),
            (np.full((2, 4), np.inf), "infinity"),
            (np.ones((0, 4)), "0 sample"),
            (np.ones((2, 3)), "3 features"),
            (np.ones(4), "2D array"),
            (np.ones((2, 4), complex), "Complex"),
        ],
    )
    def test_are_validated(self, fitted, queries, cause):
        with pytest.raises(ValueError, match=cause):
            fitted.predict(jnp.asarray(queries))
