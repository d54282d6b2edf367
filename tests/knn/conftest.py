import pytest

from jaxclf._tuning import knn as tuning
from jaxclf.knn import _device_rows
from tests.knn.problems import N_QUERIES


@pytest.fixture(autouse=True)
def _one_query_tile(monkeypatch):
    """A few undecided queries then reuse the code that was compiled for many."""
    monkeypatch.setattr(tuning, "SMALLEST_QUERY_TILE", N_QUERIES)


@pytest.fixture
def attempts(monkeypatch):
    """The plans that the driver runs."""
    plans, attempt = [], _device_rows._attempt
    monkeypatch.setattr(_device_rows, "_attempt", lambda *a: plans.append(a[3]) or attempt(*a))
    return plans
