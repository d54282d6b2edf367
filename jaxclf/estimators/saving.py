"""Keep a fitted estimator in one .npz file, with no pickle inside."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxclf.estimators._base import Classifier
from jaxclf.estimators._encoding import Arrays, decode, encode

FORMAT = "jaxclf"
FORMAT_VERSION = 1


def save(estimator: Classifier, path: str | os.PathLike[str]) -> None:
    """Write a fitted jaxclf estimator to ``path``, which is replaced whole or not at all.

    Raises ``ValueError``, before writing anything, if the estimator holds something that only a
    pickle could store, such as a callable kernel. Its ``device`` is not stored.
    """
    if not isinstance(estimator, Classifier):
        raise ValueError(
            f"save takes one of jaxclf's estimators; got {type(estimator).__name__}. "
            "Use pickle or joblib for pipelines and other wrappers."
        )
    check_is_fitted(estimator)
    arrays: Arrays = {}
    metadata = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "estimator": encode(estimator, arrays, type(estimator).__name__),
    }
    arrays["metadata"] = np.array(json.dumps(metadata).encode())
    arrays["checksum"] = np.array(_checksum(arrays))
    _write_atomically(arrays, Path(path))


def load(path: str | os.PathLike[str], *, device: Any = None) -> Any:
    """The estimator that `save` wrote to ``path``, to predict on ``device``.

    Raises ``ValueError`` for a file that is damaged, altered, not jaxclf's or from a newer release.
    """
    arrays = _read(path)
    try:
        metadata = json.loads(arrays["metadata"].item())
        is_ours, version = metadata["format"] == FORMAT, int(metadata["format_version"])
    except (KeyError, TypeError, ValueError):
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} is an .npz file, but not one written by jaxclf.save.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade jaxclf."
        )
    if str(arrays.pop("checksum", "")) != _checksum(arrays):
        raise ValueError(f"{path} was altered after it was saved: its checksum does not match.")
    return decode(metadata["estimator"], arrays).set_params(device=device)


def _checksum(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(np.ravel(array).view(np.uint8).data)
    return digest.hexdigest()


def _write_atomically(arrays: Arrays, path: Path) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: str | os.PathLike[str]) -> Arrays:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {name: np.asarray(archive[name]) for name in archive}
        except Exception as error:  # zipfile and NumPy have many kinds of error for bad bytes
            raise ValueError(
                f"{path} is truncated, damaged or not a file written by jaxclf.save: {error}"
            ) from error
