"""Who takes part in each kind of case, and with what settings."""

import importlib.util
import pkgutil
from dataclasses import dataclass, field, replace
from typing import Any

OURS = "jaxclf"


@dataclass(frozen=True)
class Contestant:
    name: str
    factory: str
    """Where to import a callable from that takes a case's parameters and gives an estimator."""
    settings: dict[str, Any] = field(default_factory=dict)
    needs: str = "sklearn"
    """The module without which it is left out."""
    device: str = "cpu"
    warms_up: bool = False
    """Whether its first call compiles or starts workers, so that even a slow one is repeated."""

    def available(self, devices: list[str]) -> bool:
        return self.device in devices and importlib.util.find_spec(self.needs) is not None

    def make(self, parameters: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(self.factory)(**self.settings | parameters)


Lineup = tuple[Contestant, ...]


def _on_each_device(name: str, factory: str, needs: str, **settings: Any) -> Lineup:
    return tuple(
        Contestant(name, factory, {"device": device, **settings}, needs, device, warms_up=True)
        for device in ("cpu", "gpu")
    )


def ours(factory: str, **settings: Any) -> Lineup:
    return _on_each_device(OURS, factory, "jaxclf", **settings)


def without(lineup: Lineup, *names: str) -> Lineup:
    return tuple(contestant for contestant in lineup if contestant.name not in names)


def _scikit_learn(factory: str, **settings: Any) -> Contestant:
    return Contestant("scikit-learn", factory, settings)


def _intelex(factory: str, **settings: Any) -> Contestant:
    return Contestant("intelex", factory, settings, "sklearnex")


def _gpu_peer(name: str, factory: str, needs: str, **settings: Any) -> Contestant:
    return Contestant(name, factory, settings, needs, "gpu", warms_up=True)


def _wrapped(wrapper: str, inner: Contestant) -> Contestant:
    return replace(inner, factory=f"benchmarks.wrappers:{wrapper}", settings={"inner": inner})


def _grid_search(inner: Contestant) -> Contestant:
    return replace(_wrapped("grid_search", inner), warms_up=True)


# Within a lineup the peer that is usually fastest comes first: it sets the others' time limit.
_CACHE = {"cache_size": 2000}
_SVC_PEERS = (_intelex("sklearnex.svm:SVC", **_CACHE), _scikit_learn("sklearn.svm:SVC", **_CACHE))
SVC = (
    *ours("jaxclf:SVC", **_CACHE),
    *_SVC_PEERS,
    _gpu_peer("cuML", "cuml.svm:SVC", "cuml", output_type="numpy", **_CACHE),
    _gpu_peer("ThunderSVM", "benchmarks.peers:ThunderSVC", "thundersvm"),
)
# LIBSVM would only run into the time limit.
LARGE_SVC = without(SVC, "scikit-learn")
SVC_CV = (*ours("jaxclf:SVCCV"), *map(_grid_search, _SVC_PEERS))
SVC_STACK = (*ours("benchmarks.pure:StackedSVC"), *(_wrapped("Loop", c) for c in _SVC_PEERS))
CALIBRATED_SVC = tuple(_wrapped("calibrated", c) for c in SVC)
PURE_SVC = (*ours("benchmarks.pure:PureSVC"), *without(SVC, OURS))
SMALL_SVC = (*ours("jaxclf:SVC"), _scikit_learn("sklearn.svm:SVC"))
ELIMINATION = tuple(_wrapped("elimination", c) for c in SMALL_SVC)
DEFAULT_SVC = (*SMALL_SVC, _intelex("sklearnex.svm:SVC"))

KNN = (
    *ours("jaxclf:KNeighborsClassifier"),
    _intelex("sklearnex.neighbors:KNeighborsClassifier", n_jobs=-1),
    Contestant("FAISS", "benchmarks.peers:FaissKNN", needs="faiss"),
    _scikit_learn("sklearn.neighbors:KNeighborsClassifier", n_jobs=-1),
    _gpu_peer("PyTorch", "benchmarks.torch_peers:TorchKNN", "torch", device="gpu"),
    _gpu_peer("cuML", "cuml.neighbors:KNeighborsClassifier", "cuml", output_type="numpy"),
    _gpu_peer("FAISS", "benchmarks.peers:FaissKNN", "faiss", device="gpu"),
)
# The peers that have all of scikit-learn's methods and options.
FULL_KNN = without(KNN, "FAISS", "PyTorch", "cuML")
# For sparse rows and rare metrics, where intelex only calls scikit-learn.
PLAIN_KNN = without(FULL_KNN, "intelex")
PURE_KNN = (*ours("benchmarks.pure:PureKNN"), *without(FULL_KNN, OURS))
# No peer has class weights, so they do the plain vote.
BALANCED_KNN = (
    *ours("jaxclf:KNeighborsClassifier", class_weight="balanced"),
    *without(FULL_KNN, OURS),
)
# On small inputs, starting scikit-learn's jobs takes longer than the search.
_SERIAL_KNN_PEER = _scikit_learn("sklearn.neighbors:KNeighborsClassifier")
SMALL_KNN = (*ours("jaxclf:KNeighborsClassifier"), _SERIAL_KNN_PEER)
KNN_CV = (*ours("jaxclf:KNeighborsClassifierCV"), _grid_search(_SERIAL_KNN_PEER))

_ADAM = {"solver": "adam", "tol": 0, "early_stopping": False, "random_state": 0}
BASIS_AND_MLP = (
    *ours("jaxclf:BasisClassifier", **_ADAM),
    _scikit_learn("benchmarks.peers:network", **_ADAM),
)
BASIS = (
    *BASIS_AND_MLP,
    *_on_each_device("PyTorch", "benchmarks.torch_peers:TorchNetwork", "torch"),
)
PURE_BASIS = (*ours("benchmarks.pure:PureBasis"), *without(BASIS_AND_MLP, OURS))
STREAMED_BASIS = tuple(_wrapped("Stream", c) for c in BASIS_AND_MLP)
DEFAULT_BASIS = (*ours("jaxclf:BasisClassifier"), _scikit_learn("benchmarks.peers:default_network"))
SEEDED_BASIS = tuple(_wrapped("Seeds", c) for c in DEFAULT_BASIS)
GRADIENT = (
    *ours("benchmarks.pure:Gradient", by_hand=True),
    *_on_each_device("jax.grad", "benchmarks.pure:Gradient", "jax", by_hand=False),
)
TEXTBOOK = (
    *ours("benchmarks.pure:TextbookRecipe"),
    Contestant("NumPy loop", "benchmarks.peers:TextbookLoop"),
)
