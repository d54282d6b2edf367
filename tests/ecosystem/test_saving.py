import hashlib
import json
import os
import pickle
import stat
import sys
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal, assert_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import KFold, PredefinedSplit, RepeatedStratifiedKFold, ShuffleSplit
from sklearn.pipeline import make_pipeline

from jaxclf import SVC, SVCCV, BasisClassifier, KNeighborsClassifier, kernels, load, save
from jaxclf.estimators import _archive
from jaxclf.estimators.saving import FORMAT_VERSION


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def saved(blobs, path):
    save(KNeighborsClassifier().fit(*blobs), path)
    return path


def rewrite(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    change(arrays)
    np.savez(path, **arrays)


@pytest.mark.parametrize("kind", ["numpy", "pandas", "wide sparse"])
def test_a_loaded_model_answers_identically(make, blobs, scores, path, kind):
    X, y = blobs
    if kind == "pandas":
        X, y = pd.DataFrame(X, columns=list("abcd")), pd.Series(np.array(["x", "y", "z"])[y])
    if kind == "wide sparse":
        X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(y), 20_000))], format="csr")
    estimator = make(device=jax.devices()[0]).fit(X, y)
    save(estimator, path)
    loaded = load(path, device="cpu")
    assert type(loaded) is type(estimator)
    assert loaded.get_params() == estimator.get_params() | {"device": "cpu"}
    assert vars(loaded).keys() == vars(estimator).keys()
    assert_array_equal(loaded.predict(X), estimator.predict(X), strict=True)
    assert_array_equal(scores(loaded, X), scores(estimator, X), strict=True)


def test_large_arrays_of_any_layout_are_stored_as_numpy_reads_them(path):
    rows = np.random.default_rng(0).random((70_000, 5))
    arrays = {"array1": rows, "array10": rows.T, "array2": rows[::-2, 1:], "array3": rows[:0]}
    _archive.write(arrays, path)
    restored, is_intact = _archive.read(path)
    assert is_intact
    assert_equal(restored, arrays)
    digest = hashlib.sha256()
    with np.load(path) as archive:
        for name, array in arrays.items():
            assert_array_equal(archive[name], array)
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
        assert archive["checksum"] == digest.hexdigest()
    rewrite(path, lambda arrays: arrays.update(array1=arrays["array1"][::-1]))
    assert not _archive.read(path)[1]


def test_parameters_keep_their_types(path):
    parameters = {"C": np.inf, "gamma": np.float32(0.5), "class_weight": {False: 2.0, True: 1}}
    save(SVC(**parameters).fit([[0.0], [1.0]], [False, True]), path)
    loaded = load(path).get_params()
    assert repr({name: loaded[name] for name in parameters}) == repr(parameters)


def test_a_kernel_with_a_gamma_for_each_feature_is_stored(blobs, scores, path):
    estimator = SVC(kernel=kernels.RBF(jax.numpy.array([0.1, 0.2, 0.3, 0.0]))).fit(*blobs)
    save(estimator, path)
    assert_array_equal(scores(load(path), blobs[0]), scores(estimator, blobs[0]))


def test_training_goes_on_after_loading(blobs, scores, path):
    X, y = blobs
    estimator = BasisClassifier(8, random_state=np.random.RandomState(0))
    save(estimator.partial_fit(X, y, classes=[0, 1, 2]), path)
    assert_array_equal(*(scores(model.partial_fit(X, y), X) for model in (load(path), estimator)))


@pytest.mark.parametrize(
    "cv",
    [
        KFold(2, shuffle=True, random_state=1),
        ShuffleSplit(2, test_size=0.5, random_state=np.random.RandomState(1)),
        RepeatedStratifiedKFold(n_splits=2, n_repeats=1, random_state=1),
        PredefinedSplit(np.arange(60) % 2),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_splitters_and_search_results_are_stored(blobs, path, cv):
    search = SVCCV(Cs=[1.0, 10.0], gammas=[0.1], cv=cv, scoring="f1_macro").fit(*blobs)
    save(search, path)
    loaded = load(path)
    assert_equal(loaded.cv_results_, search.cv_results_)
    assert_equal(list(loaded.cv.split(*blobs)), list(cv.split(*blobs)))


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        (SVC(kernel=lambda A, B: A @ B.T), "kernel"),
        (KNeighborsClassifier(weights=np.ones_like), "weights"),
        (
            SVCCV(Cs=[1.0], gammas=[0.1], cv=2, scoring=make_scorer(f1_score, average="macro")),
            "scoring",
        ),
    ],
    ids=["kernel", "weights", "scoring"],
)
def test_code_is_refused_before_anything_is_written(blobs, path, estimator, name):
    estimator.fit(*blobs)
    with pytest.raises(ValueError, match=f"{name} cannot be saved"):
        save(estimator, path)
    assert list(path.parent.iterdir()) == []


def test_only_our_fitted_estimators_are_saved(path):
    with pytest.raises(NotFittedError):
        save(SVC(), path)
    with pytest.raises(ValueError, match="got Pipeline"):
        save(make_pipeline(SVC()), path)


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(saved, blobs, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        save(KNeighborsClassifier(1).fit(*blobs), saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666], ids=oct)
def test_saving_again_keeps_the_mode_and_drafts_in_private(saved, monkeypatch, mode):
    def spy(file, **arrays):
        drafts.append(stat.S_IMODE(os.fstat(file.fileno()).st_mode))
        savez(file, **arrays)

    drafts, savez = [], np.savez
    monkeypatch.setattr(np, "savez", spy)
    saved.chmod(mode)
    save(load(saved), saved)
    assert (drafts, stat.S_IMODE(saved.stat().st_mode)) == ([0o600], mode)


@posix
def test_a_new_file_has_the_mode_of_any_other(saved):
    other = saved.with_name("other")
    other.touch()
    assert saved.stat().st_mode == other.stat().st_mode


@posix
def test_the_owner_and_group_are_kept_or_the_group_gains_nothing(saved, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if os.getuid():
        pytest.skip("only root can give a file away")
    os.chown(saved, 1234, 5678)
    saved.chmod(0o664)
    save(load(saved), saved)
    assert (saved.stat().st_uid, saved.stat().st_gid) == (1234, 5678)
    monkeypatch.setattr(os, "fchown", refuse)
    save(load(saved), saved)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o644


@posix
@pytest.mark.parametrize("is_dangling", [False, True])
def test_saving_to_a_link_replaces_its_target(saved, blobs, is_dangling):
    link = saved.with_name("latest")
    link.symlink_to(saved.name)
    if is_dangling:
        saved.unlink()
    save(KNeighborsClassifier(1).fit(*blobs), link)
    assert link.is_symlink()
    assert load(saved).n_neighbors == 1


@posix
def test_a_pipe_is_written_to_and_stays_a_pipe(saved):
    pipe, copy = saved.with_name("pipe"), saved.with_name("copy")
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: copy.write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    save(load(saved), pipe)
    reader.join(10)
    assert pipe.is_fifo()
    assert load(copy).n_samples_fit_ == 60


def test_a_missing_folder_is_reported_by_the_callers_path(saved):
    with pytest.raises(FileNotFoundError, match=r"absent.model\.npz"):
        save(load(saved), saved.parent / "absent" / "model.npz")


@pytest.mark.parametrize("error", [MemoryError(), OSError(5, "Input/output error")], ids=repr)
def test_a_good_file_is_not_blamed_for_the_machine(saved, monkeypatch, error):
    def fail(*args, **options):
        raise error

    monkeypatch.setattr(np.lib.format, "read_array", fail)
    with pytest.raises(type(error)):
        load(saved)


def test_a_damaged_shape_is_not_taken_for_a_lack_of_memory(path):
    _archive.write({"array0": np.zeros(10_000)}, path)
    path.write_bytes(path.read_bytes().replace(b"(10000,), }" + b" " * 9, b"(%d,), }" % 10**13))
    with pytest.raises(ValueError, match="damaged"):
        load(path)


def test_every_truncation_is_refused(saved):
    content = saved.read_bytes()
    for length in range(0, len(content), 97):
        saved.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            load(saved)


def test_a_changed_byte_is_refused_or_changes_nothing(saved):
    content, original = saved.read_bytes(), pickle.dumps(load(saved))
    refused = 0
    for position in range(0, len(content), 23):
        damaged = bytearray(content)
        damaged[position] ^= 0x11
        saved.write_bytes(damaged)
        try:
            assert pickle.dumps(load(saved)) == original  # zip headers have unused fields
        except ValueError:
            refused += 1
    assert refused > 0.8 * len(content) / 23


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: arrays.update(array0=arrays["array0"] + 1),
        lambda arrays: arrays.update(metadata=arrays["metadata"].item().replace(b": 5", b": 7")),
        lambda arrays: arrays.pop("array0"),
        lambda arrays: arrays.pop("checksum"),
    ],
    ids=["array", "metadata", "no array", "no checksum"],
)
def test_an_edited_file_is_refused(saved, change):
    rewrite(saved, change)
    with pytest.raises(ValueError, match="altered"):
        load(saved)


def test_a_newer_file_says_to_upgrade(saved):
    def bump(arrays):
        metadata = json.loads(arrays["metadata"].item())
        arrays["metadata"] = json.dumps(metadata | {"format_version": FORMAT_VERSION + 1})

    rewrite(saved, bump)
    with pytest.raises(ValueError, match="Upgrade jaxclf"):
        load(saved)


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.savez(file, X=np.ones(3)),
        lambda file: np.savez(file, metadata="[1, 2]"),
        lambda file: np.savez(file, metadata=np.array([{}], object)),
        lambda file: np.save(file, np.ones(3)),
        lambda file: pickle.dump(SVC(), file),
    ],
    ids=["npz", "other metadata", "pickle inside", "npy", "pickle"],
)
def test_a_foreign_file_is_refused(path, write):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=r"written by jaxclf\.save"):
        load(path)


def edit_metadata(path, change):
    """Edit the file as another writer would, with a checksum to match."""
    arrays, _ = _archive.read(path)
    metadata = json.loads(arrays["metadata"].item())
    change(metadata, *metadata["estimator"]["estimator"][1:])
    _archive.write(arrays | {"metadata": np.array(json.dumps(metadata).encode())}, path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, __, fitted: fitted.pop("n_samples_fit_"), "lacks 'n_samples_fit_'"),
        (lambda _, __, fitted: fitted.pop("classes_"), "lacks 'classes_'"),
        (lambda _, __, fitted: fitted.update(labels_=1), "unknown entries.*labels_"),
        (lambda _, parameters, __: parameters.update(k=1), "unknown entries.*k"),
        (lambda metadata, *_: metadata["added"].update(predict=1), "unknown entries.*predict"),
    ],
)
def test_the_names_in_a_file_are_checked(saved, change, message):
    edit_metadata(saved, change)
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_a_fit_sets_exactly_the_declared_attributes(fitted, blobs):
    fitted.predict(blobs[0])
    held = vars(fitted).keys() - fitted.get_params().keys() - {"_cache", *fitted._stored_if_set}
    assert held == set(fitted._stored)
