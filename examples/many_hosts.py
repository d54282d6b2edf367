"""Train all three models on rows that are spread over several processes.

Start it once on each host, with the address of host 0 and each host's own number:

    python examples/many_hosts.py host0:1234 --processes 2 --number 0
"""

import argparse
import json

import jax
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxclf import basis, kernels, knn, svc


def rows_of(seed: int, n_rows: int = 240) -> tuple[np.ndarray, np.ndarray]:
    """Stands for the part of a data set that one host reads."""
    X = np.random.default_rng(seed).normal(size=(n_rows, 4)).astype(np.float32)
    return X, np.where(X[:, 0] * X[:, 1] > 0, 1, -1).astype(np.int32)


@jax.jit
def answers(X: Array, y: Array, queries: Array) -> dict[str, Array]:
    """The same code serves one device and many."""
    start = basis.init(jax.random.key(0), n_features=4, n_hidden=8)
    params = basis.fit(start, X, y, optimizer=optax.adam(0.05), steps=50).params
    model = svc.fit(X, y, kernel=kernels.RBF(0.5), tol=1e-4)
    return {
        "basis": basis.decision_function(params, queries),
        "knn": knn.search(X, queries, 3).indices,
        "svc": svc.decision_function(model, queries),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coordinator", help="HOST:PORT of process 0, which listens only there")
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--number", type=int, required=True)
    options = parser.parse_args()
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.number,
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
    )
    mesh = Mesh(np.array(jax.devices()), ["rows"])
    by_rows, everywhere = (NamedSharding(mesh, PartitionSpec(axis)) for axis in ("rows", None))
    X, y = jax.make_array_from_process_local_data(by_rows, rows_of(options.number))
    results = jax.jit(answers, out_shardings=everywhere)(X, y, rows_of(99, 5)[0])
    print(json.dumps({name: np.asarray(values).tolist() for name, values in results.items()}))


if __name__ == "__main__":
    main()
