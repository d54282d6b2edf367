"""An SVC that chooses C and gamma by cross-validation."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from jaxclf._monitor import Monitor
from jaxclf._types import Rows
from jaxclf.estimators._arrays import to_host
from jaxclf.estimators._base import DeviceCache, check_weights, fitting
from jaxclf.estimators._kernel_machine import KernelMachine
from jaxclf.estimators.svc import SVC
from jaxclf.svc._one_vs_one import spread

_SHARED = (
    "kernel",
    "degree",
    "coef0",
    "shrinking",
    "tol",
    "cache_size",
    "class_weight",
    "max_iter",
    "decision_function_shape",
    "break_ties",
    "device",
)


class _Data(NamedTuple):
    X: Rows
    y: np.ndarray
    weights: np.ndarray | None
    splits: list[tuple[np.ndarray, np.ndarray]]


class _Fold(NamedTuple):
    number: int
    model: SVC
    weights: np.ndarray


class SVCCV(KernelMachine):
    """Search a grid of C and gamma as ``GridSearchCV(SVC())`` would, then fit all rows.

    Folds are row masks over data that is prepared once for each gamma, and each C starts from the
    solution for the one below.

    Parameters
    ----------
    Cs : sequence of float, default=(0.1, 1, 10, 100)
    gammas : sequence of float, "scale" or "auto", default=("scale",)
    cv : int, splitter or iterable of splits, default=5
    scoring : str, callable or None, default=None
        One scorer, as scikit-learn takes it; accuracy by default.
    verbose : bool, default=False
        Whether to show a progress bar.
    kernel, degree, coef0, shrinking, tol, cache_size, class_weight, max_iter,
    decision_function_shape, break_ties, device
        As for `SVC`.

    Attributes
    ----------
    best_params_, best_score_, best_index_, cv_results_, n_splits_
        As in ``GridSearchCV``, without times. Every fitted attribute of `SVC` is there too.
    """

    _parameter_constraints = {
        **{name: SVC._parameter_constraints[name] for name in (*_SHARED, "verbose")},
        "Cs": ["array-like"],
        "gammas": ["array-like"],
        "cv": ["cv_object"],
        "scoring": [str, callable, None],
    }

    def __init__(
        self,
        Cs: Any = (0.1, 1.0, 10.0, 100.0),
        gammas: Any = ("scale",),
        *,
        cv: Any = 5,
        scoring: Any = None,
        kernel: Any = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        device: Any = None,
    ):
        self.Cs = Cs
        self.gammas = gammas
        self.cv = cv
        self.scoring = scoring
        self.kernel = kernel
        self.degree = degree
        self.coef0 = coef0
        self.shrinking = shrinking
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.device = device

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """``sample_weight`` weighs both the fits and the scores; ``groups`` goes to ``cv``."""
        Cs, gammas = ([_plain(value) for value in values] for values in (self.Cs, self.gammas))
        grid = [{"C": C, "gamma": gamma} for C, gamma in itertools.product(Cs, gammas)]
        if not grid:
            raise ValueError("Cs and gammas must each hold at least one value.")
        for params in grid:
            self._candidate(**params)._validate_params()
        X, y = self._check_training(X, y)
        weights = None if sample_weight is None else check_weights(sample_weight, X)
        splits = list(check_cv(self.cv, y, classifier=True).split(X, y, to_host(groups)))
        if not splits:
            raise ValueError("cv gave no splits.")

        scores = np.full((len(Cs), len(gammas), len(splits)), np.nan)
        with Monitor("SVCCV", verbose=bool(self.verbose)) as monitor:
            data = _Data(X, y, weights, splits)
            for done, (place, score) in enumerate(self._search(data, Cs, gammas), start=1):
                scores[place] = score
                monitor.report(done / scores.size)
        self._record(grid, scores.reshape(len(grid), -1))

        best = self._candidate(**self.best_params_).fit(X, y, weights)
        self.__dict__.update(
            {name: value for name, value in vars(best).items() if name.endswith("_")}
        )
        self._gamma = best._gamma
        return self

    def _candidate(self, **params: Any) -> SVC:
        return SVC(**{name: getattr(self, name) for name in _SHARED}, **params)

    def _search(self, data: _Data, Cs: list, gammas: list) -> Iterator[tuple[tuple, float]]:
        """Each score, with its place by C, gamma and fold."""
        classes, codes = np.unique(data.y, return_inverse=True)
        training_weights = _training_weights(data, codes)
        score = self._scorer(data)
        for g, gamma in enumerate(gammas):
            # Folds share one kernel, unless gamma="scale" gives each its own.
            by_kernel: dict[float, list[_Fold]] = {}
            for number, weights in enumerate(training_weights):
                model = self._candidate(gamma=gamma)
                fold = _Fold(number, model, model._prepare(data.X, classes, codes, weights))
                by_kernel.setdefault(model._gamma, []).append(fold)
            for folds in by_kernel.values():
                for c, fold in _along_C(data.X, codes, folds, Cs):
                    yield (c, g, fold.number), score(fold.model, data.splits[fold.number][1])

    def _scorer(self, data: _Data) -> Callable[[SVC, np.ndarray], float]:
        X, y, weights, _ = data
        scorer = check_scoring(self._candidate(), self.scoring)
        if hasattr(scorer, "_accept_sample_weight"):
            takes_weights = scorer._accept_sample_weight()
        else:
            takes_weights = "sample_weight" in inspect.signature(scorer).parameters
        if weights is not None and takes_weights:
            return lambda model, rows: scorer(model, X[rows], y[rows], sample_weight=weights[rows])
        if weights is not None:
            warnings.warn(
                "The scorer takes no sample_weight, so scores are not weighted.", stacklevel=5
            )
        return lambda model, rows: scorer(model, X[rows], y[rows])

    def _record(self, grid: list[dict[str, Any]], scores: np.ndarray) -> None:
        means = scores.mean(1)
        if np.isnan(means).all():
            raise ValueError("Every setting of C and gamma failed or was scored as NaN.")
        ranks = rankdata(-np.nan_to_num(means, nan=-np.inf), method="min").astype(np.int32)
        self.cv_results_ = {
            "params": grid,
            "param_C": np.array([params["C"] for params in grid]),
            "param_gamma": [params["gamma"] for params in grid],
            **{f"split{f}_test_score": column for f, column in enumerate(scores.T)},
            "mean_test_score": means,
            "std_test_score": scores.std(1),
            "rank_test_score": ranks,
        }
        self.n_splits_ = scores.shape[1]
        self.best_index_ = int(ranks.argmin())
        self.best_params_ = grid[self.best_index_]
        self.best_score_ = float(means[self.best_index_])


def _training_weights(data: _Data, codes: np.ndarray) -> list[np.ndarray]:
    """Each fold as weights on all rows: 0 for those that it does not train on."""
    rows = np.arange(len(codes))
    given = np.ones(len(rows)) if data.weights is None else data.weights
    folds = [given * np.bincount(rows[train], minlength=len(rows)) for train, _ in data.splits]
    for number, weights in enumerate(folds):
        if len(np.unique(codes[weights > 0])) < 2:
            raise ValueError(f"Two classes are needed, but fold {number} trains on only one class.")
    return folds


def _along_C(
    X: Rows, codes: np.ndarray, folds: list[_Fold], Cs: list
) -> Iterator[tuple[int, _Fold]]:
    """Fit each fold's model at each C in rising order, and pause wherever that succeeds."""
    weights = [fold.weights for fold in folds]
    trainer = folds[0].model._trainer(X, codes, np.any(weights, axis=0))
    stopping = folds[0].model._stopping(Monitor())
    starts: list[np.ndarray | None] = [None] * len(folds)
    for c in np.argsort(Cs):
        fits = trainer.fit(Cs[c], weights, starts, stopping)
        starts = [spread(fit.machine, len(codes)) for fit in fits]
        for fold, fit in zip(folds, fits, strict=True):
            fold.model.C, fold.model._cache = Cs[c], DeviceCache()
            try:
                fold.model._adopt(fit)
            except ValueError as error:
                message = f"C={Cs[c]}, gamma={fold.model.gamma} is scored as NaN: {error}"
                warnings.warn(message, FitFailedWarning, stacklevel=5)
            else:
                yield c, fold


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Real) else value
