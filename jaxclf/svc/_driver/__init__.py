"""What the estimators add to the solver: kernel values, float64 proof, class pairs, prediction."""

from jaxclf.svc._driver.gamma import scale_gamma
from jaxclf.svc._driver.gram import n_rows, take
from jaxclf.svc._driver.grams import AnyKernel, product_form
from jaxclf.svc._driver.machine import Machine, normals
from jaxclf.svc._driver.one_vs_one import Fits, Settings
from jaxclf.svc._driver.predict import Predictor
from jaxclf.svc._driver.refine import Outcome, Stopping

__all__ = [
    "AnyKernel",
    "Fits",
    "Machine",
    "Outcome",
    "Predictor",
    "Settings",
    "Stopping",
    "n_rows",
    "normals",
    "product_form",
    "scale_gamma",
    "take",
]
