"""Every feature through every interface: each case changes one thing in its model's usual case.

A name starts with its group, such as "input" or "data", which ``--cases`` can select.
"""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cityblock
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

from benchmarks import contestants as lineups
from benchmarks import data, forms
from benchmarks.contestants import OURS, Lineup, without
from benchmarks.jobs import BOTH, EACH, FIT, Case, Form, Job

STORAGE = ("save", "load", "load+predict")  # the last shows work that loading puts off
BOOLEAN_METRICS = ("dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule")


@dataclass(frozen=True)
class Recipe:
    """A case, in parts that can be changed one at a time."""

    lineup: Lineup
    phases: tuple[str, ...]
    shape: dict[str, Any]
    """The arguments of ``source``."""
    parameters: dict[str, Any] = field(default_factory=dict)
    form: Form | None = None
    source: Callable[..., data.Dataset] = data.classification
    warm_seconds: float = 0.3  # short, since there are many cases
    shares_process: bool = True

    def but(self, **parts: Any) -> Self:
        return replace(self, **parts)

    def on(self, **shape: Any) -> Self:
        return self.but(shape=self.shape | shape)

    def using(self, **parameters: Any) -> Self:
        return self.but(parameters=self.parameters | parameters)

    def case(self, name: str) -> Case:
        size = "{rows:,} × {features:,}, {queries:,} queries".format(**self.shape)
        job = Job(
            self.parameters,
            self.phases,
            warm_seconds=self.warm_seconds,
            shares_process=self.shares_process,
        )
        load = partial(self.source, **self.shape)
        return Case(f"{name} ({size})", load, self.lineup, job, self.form)


SVC = Recipe(lineups.SVC, EACH, {"rows": 6000, "queries": 3000, "features": 20})
KNN = Recipe(lineups.FULL_KNN, BOTH, {"rows": 50_000, "queries": 2000, "features": 32})
BASIS = Recipe(
    lineups.BASIS_AND_MLP,
    EACH,
    {"rows": 20_000, "queries": 100_000, "features": 32},
    {"n_hidden": 100, "batch_size": 200, "max_iter": 10},
    warm_seconds=1.0,  # scikit-learn's large temporary arrays make its times scatter
)
PURE_SVC = SVC.but(lineup=lineups.PURE_SVC).using(gamma=0.05)
PURE_KNN = KNN.but(lineup=lineups.PURE_KNN)
PURE_BASIS = BASIS.but(lineup=lineups.PURE_BASIS)


def _inputs(usual: Recipe) -> Iterator[Case]:
    yield usual.but(form=forms.float64).case("input: float64")
    for library, form in ("pandas", forms.frames), ("torch", forms.tensors):
        if importlib.util.find_spec(library):
            yield usual.but(form=form).case(f"input: {library}")


def _arrangements(usual: Recipe) -> Iterator[Case]:
    yield usual.on(majority=0.97).case("data: imbalanced")
    yield usual.but(form=forms.sorted_by_class).case("data: sorted by class")
    yield usual.but(form=forms.duplicated).case("data: duplicated")


def _pure(pure: Recipe, *queries: str) -> Iterator[Case]:
    yield pure.but(phases=(*pure.phases, *queries)).case("pure: usual")
    yield pure.but(form=forms.float64).case("pure: float64")
    yield pure.on(rows=200, queries=100).case("pure: small")


def sweep_svc() -> Iterator[Case]:
    usual = SVC
    yield usual.but(phases=(*EACH, "decision_function")).case("input: float32")
    yield from _inputs(usual)
    yield (
        usual.on(rows=3000, queries=1000, features=200)
        .but(form=forms.thinned)
        .case("input: sparse")
    )
    text = usual.on(rows=1400, queries=500, features=20_000).but(source=data.documents)
    yield text.case("input: sparse text")
    yield text.using(kernel="linear").case("input: sparse text, linear")

    for kernel in "linear", "poly", "sigmoid":
        yield usual.using(kernel=kernel).case(f"kernel: {kernel}")
    given = usual.but(lineup=without(usual.lineup, "intelex"))
    matrices = partial(forms.pairwise, rbf_kernel)
    yield given.but(form=matrices).using(kernel="precomputed").case("kernel: precomputed")
    yield given.using(kernel=rbf_kernel).case("kernel: a function")

    yield usual.using(C=100).case("option: C=100")
    yield usual.but(form=forms.weighted).case("option: sample weights")
    yield usual.on(majority=0.9).using(class_weight="balanced").case("option: class weights")
    calibrated = usual.on(rows=3000).but(lineup=lineups.CALIBRATED_SVC)
    yield calibrated.but(phases=("fit", "predict_proba")).case("option: calibrated")
    yield usual.on(queries=100).but(phases=STORAGE).case("option: save and load")
    search = usual.on(rows=1500).but(lineup=lineups.SVC_CV, phases=FIT)
    yield search.using(Cs=[0.1, 1, 10], gammas=[0.01, 0.1]).case("option: SVCCV")

    yield usual.on(rows=200, queries=100).case("size: small")
    yield usual.on(rows=2000).case("size: medium")
    yield usual.on(rows=14_000).case("size: large")
    yield usual.on(rows=800, queries=400, features=5000).case("size: very wide")
    yield usual.on(rows=50_000, features=3, separation=3, noise=0.002).case("size: very tall")

    yield from _arrangements(usual)
    many = usual.on(queries=1000).but(phases=(*EACH, "decision_function"))
    yield many.on(classes=10).case("data: 10 classes")
    yield many.on(rows=3000, classes=100).case("data: 100 classes")
    apart = usual.but(source=data.blobs)
    yield apart.on(rows=100_000).case("data: far apart")
    yield apart.on(rows=40_000, classes=5).case("data: 5 classes far apart")
    yield apart.on(rows=3000, classes=100).case("data: 100 classes far apart")

    yield from _pure(PURE_SVC, "decision_function")
    for kernel in "linear", "poly", "sigmoid":
        yield PURE_SVC.using(kernel=kernel).case(f"pure: {kernel}")
    yield PURE_SVC.but(form=forms.weighted).case("pure: sample weights")


def _traceable_manhattan(a: Any, b: Any) -> Any:
    return abs(a - b).sum()


def _metrics(usual: Recipe, alone: Recipe) -> Iterator[Case]:
    for metric in "manhattan", "chebyshev", "cosine":
        yield usual.on(queries=500).using(metric=metric).case(f"metric: {metric}")
    yield alone.using(metric="sqeuclidean").case("metric: sqeuclidean")
    yield usual.on(rows=10_000, queries=200).using(p=3).case("metric: minkowski, p=3")
    places = alone.on(features=2).but(form=forms.places)
    yield places.using(metric="haversine").case("metric: haversine")
    given = alone.on(rows=5000).but(form=partial(forms.pairwise, euclidean_distances))
    yield given.using(metric="precomputed").case("metric: precomputed")
    calls = usual.on(rows=1000, queries=100).but(lineup=lineups.SMALL_KNN)
    yield calls.using(metric=_traceable_manhattan).case("metric: a JAX function")
    yield calls.using(metric=cityblock).case("metric: a Python function")

    few = alone.on(rows=10_000, queries=500)
    for metric in "braycurtis", "canberra", "correlation":
        yield few.using(metric=metric).case(f"SciPy: {metric}")
    scales = np.linspace(1, 2, few.shape["features"])
    for metric, extra in (
        ("mahalanobis", {"VI": np.diag(scales)}),
        ("seuclidean", {"V": scales}),
        ("minkowski", {"w": scales}),
    ):
        name = f"SciPy: {metric} with {', '.join(extra)}"
        yield few.on(queries=200).using(metric=metric, metric_params=extra).case(name)
    for metric in "hamming", *BOOLEAN_METRICS:
        yield few.but(form=forms.boolean).using(metric=metric).case(f"SciPy: {metric}")


def sweep_knn() -> Iterator[Case]:
    usual = KNN
    alone = usual.but(lineup=lineups.PLAIN_KNN)
    yield usual.but(phases=(*BOTH, *EACH, "predict_proba", "kneighbors")).case("input: float32")
    yield from _inputs(usual)
    yield alone.on(rows=10_000, features=200).but(form=forms.thinned).case("input: sparse")
    text = alone.on(rows=10_000, queries=1000, features=20_000).but(source=data.documents)
    yield text.case("input: sparse text")
    yield text.using(metric="cosine").case("input: sparse text, cosine")
    yield text.on(queries=200).using(metric="manhattan").case("input: sparse text, manhattan")

    yield from _metrics(usual, alone)

    for k in 1, 500:
        yield usual.using(n_neighbors=k).case(f"option: k={k}")
    yield usual.using(weights="distance").case("option: distance weights")
    yield usual.but(lineup=lineups.BALANCED_KNN).case("option: class weights")
    yield usual.on(rows=500_000, queries=100).but(phases=STORAGE).case("option: save and load")
    search = usual.on(rows=3000).but(lineup=lineups.KNN_CV, phases=FIT)
    yield search.using(max_neighbors=10).case("option: KNeighborsClassifierCV")

    yield usual.on(rows=200, queries=100).but(lineup=lineups.SMALL_KNN).case("size: small")
    yield usual.on(rows=300_000).case("size: large")
    yield usual.on(rows=500_000, queries=10).case("size: few queries")
    yield usual.on(rows=1000, queries=100_000).case("size: many queries")
    yield usual.on(rows=2000, queries=500, features=10_000).case("size: very wide")
    yield usual.on(rows=1_000_000, features=3).case("size: very tall")

    yield from _arrangements(usual)
    yield usual.on(classes=100).but(phases=(*BOTH, "predict_proba")).case("data: 100 classes")

    yield from _pure(PURE_KNN, "predict_proba", "kneighbors")
    for metric in "manhattan", "cosine":
        yield PURE_KNN.on(queries=500).using(metric=metric).case(f"pure: {metric}")
    yield PURE_KNN.using(weights="distance").case("pure: distance weights")
    yield PURE_KNN.on(rows=200_000, features=3).case("pure: very tall")


def sweep_basis() -> Iterator[Case]:
    usual = BASIS
    queries = ("predict_proba", "decision_function")
    yield usual.but(phases=(*EACH, *queries)).case("input: float32")
    yield from _inputs(usual)
    fewer = usual.on(queries=20_000)
    yield fewer.on(features=200).but(form=forms.thinned).case("input: sparse")
    text = fewer.on(rows=4000, features=20_000).but(source=data.documents)
    yield text.using(max_iter=3).case("input: sparse text")

    for solver in "lbfgs", "gd":
        yield usual.using(solver=solver, batch_size="auto", max_iter=30).case(f"solver: {solver}")
    for activation in "relu", "sigmoid", "softplus":
        yield usual.using(activation=activation).case(f"solver: adam, {activation}")
    for size in 16, 4000:
        yield usual.on(rows=8000).using(batch_size=size).case(f"solver: adam, batches of {size}")
    yield usual.but(lineup=lineups.STREAMED_BASIS).case("solver: partial_fit")
    defaults = fewer.on(rows=2000).but(lineup=lineups.DEFAULT_BASIS)
    yield defaults.but(parameters={"random_state": 0}).case("solver: the defaults")

    yield usual.but(form=forms.weighted).case("option: sample weights")
    yield usual.on(majority=0.9).using(class_weight="balanced").case("option: class weights")
    yield usual.using(early_stopping=True).case("option: early stopping")
    yield usual.using(n_hidden=4).case("option: 4 units")
    yield (
        fewer.but(lineup=lineups.BASIS).using(n_hidden=1000, max_iter=5).case("option: 1,000 units")
    )
    yield usual.on(queries=100).but(phases=STORAGE).case("option: save and load")

    yield usual.on(rows=200, queries=100).using(max_iter=200).case("size: small")
    yield usual.on(rows=200_000).using(max_iter=3).case("size: large")
    wide = usual.on(rows=2000, queries=2000, features=10_000).but(lineup=lineups.BASIS)
    yield wide.using(max_iter=5).case("size: very wide")
    yield usual.on(rows=1_000_000, features=3).using(max_iter=1).case("size: very tall")

    yield from _arrangements(usual)
    yield usual.on(classes=100).but(phases=(*EACH, "predict_proba")).case("data: 100 classes")

    yield from _pure(PURE_BASIS, *queries)
    full_batch = PURE_BASIS.using(batch_size="auto", max_iter=30)
    for solver in "lbfgs", "gd":
        yield full_batch.using(solver=solver).case(f"pure: {solver}")
    yield PURE_BASIS.but(form=forms.weighted).case("pure: sample weights")
    yield PURE_BASIS.on(classes=100).case("pure: 100 classes")


def tenfold() -> Iterator[Case]:
    """The report compares each case with the first whose name starts alike."""
    models = {"SVC": SVC, "k-NN": KNN, "basis": BASIS}
    models |= {"pure SVC": PURE_SVC, "pure k-NN": PURE_KNN, "pure basis": PURE_BASIS}
    for name, recipe in models.items():
        ours = tuple(contestant for contestant in recipe.lineup if contestant.name == OURS)
        usual = recipe.but(lineup=ours, phases=EACH, shares_process=False)
        yield usual.case(f"{name}: usual")
        for part in "rows", "queries":
            yield usual.on(**{part: 10 * usual.shape[part]}).case(f"{name}: 10 × the {part}")
