"""The estimators compile only for work that repays it, and keep few programs."""

import gc
import weakref

import numpy as np
import pytest

from jaxclf.knn._driver import dense
from tests.knn.problems import draw, fitted


def test_widths_ks_and_batch_sizes_compile_nothing(compiled):
    for width in range(1, 201):
        X, queries = draw(n_rows=200, n_features=width)
        fitted(X).predict(queries)
    X, _ = draw(n_rows=5000, n_features=20)
    for k in range(1, 27, 2):
        fitted(X, k).predict(X[:100])
    model = fitted(X)
    for size in range(1, 501, 13):
        model.predict(X[:size])
    assert compiled == []


@pytest.mark.usefixtures("compiles_any_size")
def test_work_that_adds_up_compiles_one_program_for_nearby_ks_and_batches(monkeypatch, compiled):
    monkeypatch.setattr(dense, "_COMPILE_AFTER_SECONDS", 1e-4)
    X, _ = draw(n_rows=3000, n_features=21)
    first = fitted(X).predict(X[:100])
    assert compiled == []
    for k, size in [(3, 70), (4, 128), (5, 100)]:
        last = fitted(X, k).predict(X[:size])
    assert len(compiled) == 1
    np.testing.assert_array_equal(first, last)


@pytest.mark.usefixtures("compiles_any_size")
def test_programs_for_many_widths_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(dense, "_COMPILE_AFTER_SECONDS", 0)
    programs, make = [], dense._Program

    def tracked(*arguments):
        program = make(*arguments)
        programs.append(weakref.ref(program.call))
        return program

    monkeypatch.setattr(dense, "_Program", tracked)
    for width in range(301, 304 + dense._PROGRAMS_KEPT):
        X, _ = draw(n_rows=64, n_features=width)
        fitted(X).predict(X)
    gc.collect()
    assert len(programs) > sum(program() is not None for program in programs)
    assert sum(program() is not None for program in programs) == dense._PROGRAMS_KEPT


def test_devices_share_programs_among_nearby_sizes(monkeypatch, compiled):
    monkeypatch.setattr(dense.jax, "default_backend", lambda: "gpu")
    fitted(draw()[0]).predict(draw()[1])
    compiled.clear()
    for n_rows, n_queries, k in [(520, 17, 1), (777, 25, 3), (1024, 32, 8)]:
        X, queries = draw(n_rows=n_rows)
        fitted(X, k).predict(queries[:n_queries])
    assert compiled == []
