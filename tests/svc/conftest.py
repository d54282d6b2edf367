import pytest


@pytest.fixture(params=["numpy", "compiled"])
def either_route(request, monkeypatch):
    """Small problems run in NumPy, so this sends them the way of large ones too."""
    if request.param == "compiled":
        monkeypatch.setattr("jaxclf.svc._driver.route.UNCOMPILED_ROWS", 0)
