"""Keep a fitted estimator in one .npz file, with no pickle inside."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxclf.estimators import _archive
from jaxclf.estimators._base import Classifier
from jaxclf.estimators._encoding import decode, encode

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
    arrays: _archive.Arrays = {}
    metadata = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "estimator": encode(estimator, arrays, type(estimator).__name__),
    }
    arrays["metadata"] = np.array(json.dumps(metadata).encode())
    _archive.write(arrays, Path(path))


def load(path: str | os.PathLike[str], *, device: Any = None) -> Any:
    """The estimator that `save` wrote to ``path``, to predict on ``device``.

    Raises ``ValueError`` for a file that is damaged, altered, not jaxclf's or from a newer release.
    """
    arrays, is_intact = _archive.read(Path(path))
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
    if not is_intact:
        raise ValueError(f"{path} was altered after it was saved: its checksum does not match.")
    return decode(metadata["estimator"], arrays).set_params(device=device)
