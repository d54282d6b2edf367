"""The harness, on tiny cases. Nothing here depends on how fast anything is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn.neighbors
import sklearn.svm
from sklearn.preprocessing import StandardScaler

from benchmarks import audits, cases, charts, data, report
from benchmarks.contestants import Contestant
from benchmarks.jobs import Job
from benchmarks.measure import Measurement, Workers
from benchmarks.results import Figure, Record


def test_a_run_without_data_writes_json_tables_and_a_chart(tmp_path):
    options = ["svc", "--cases", "magic04, C=100", "--max-rows", "100"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks", *options, "--output", tmp_path / "run.json"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAXCLF_DATA": ""},
        check=True,
    )
    run = json.loads((tmp_path / "run.json").read_text())
    (record,) = run["records"]
    assert "stand-in" in record["case"]
    assert {"jax", "scikit-learn"} <= run["machine"]["versions"].keys()
    measured = {m["contestant"]: m for m in record["measurements"]}
    for name in "jaxclf", "scikit-learn":
        assert measured[name]["quality"]["violation"] < 1.5e-3
        assert measured[name]["quality"]["accuracy"] > 0.6
        assert len(measured[name]["seconds"]["fit"]) == len(measured[name]["seconds"]["predict"])
    assert "× fastest peer" in (tmp_path / "run.md").read_text()
    assert (tmp_path / "run.ratios.png").stat().st_size > 0


def test_case_names_are_unique_and_every_factory_of_ours_takes_its_parameters():
    for suite in cases.SUITES.values():
        assert len({case.name for case in suite()}) == len(list(suite()))
        for case in suite():
            assert hasattr(case.lineup[0].make(case.job.parameters), "fit")


def test_an_endless_peer_loses_its_process_and_is_shown_as_a_lower_bound(tmp_path):
    noise = data.gaussian(200, 10, 2)
    endless = Contestant("peer", "sklearn.svm:SVC", {"kernel": "linear", "C": 1e30})
    joblib.dump(noise, tmp_path / "data")
    quick = Contestant("peer", "sklearn.svm:SVC")
    job = Job({}, ("save", "load+decision_function"), warm_seconds=0, shares_process=True)
    with Workers() as workers:
        first = workers.measure(quick, job, tmp_path / "data", limit=60)
        assert list(first.seconds) == ["fit", "save", "load", "predict", "decision_function"]
        assert first.peak_mb is None
        assert len(workers.kept) == 1
        peer = workers.measure(endless, job, tmp_path / "data", limit=0.2)
        assert not workers.kept
    ours = Measurement("jaxclf", "cpu", {"fit": [1.0, 0.1], "predict": [1.0]})
    record = Record("suite", "case", [200, 2], ["fit", "predict"], [ours, peer])
    assert record.ratio(ours, "fit") == Figure(2.0, is_lower_bound=True)
    assert record.ratio(ours, "predict") is None
    assert "> 0.2 s" in report.case_table(record)


def test_each_device_is_compared_with_its_own_peers(tmp_path):
    def record(rows, gpu_peer_seconds):
        times = {("jaxclf", "cpu"): 2, ("jaxclf", "gpu"): 0.5, ("peer", "cpu"): 6}
        times["peer", "gpu"] = gpu_peer_seconds
        measurements = [Measurement(*who, {"fit": [time]}) for who, time in times.items()]
        return Record("scaling", f"SVC, {rows}", [rows, 2], ["fit"], measurements)

    records = [record(100, 1), record(1000, 4)]
    assert [records[0].ratio(m, "fit").value for m in records[0].ours] == [3, 2]
    lines = report.document({"versions": {}}, records).splitlines()
    (means,) = (line for line in lines if "geometric mean" in line)
    assert means.replace("|", " ").split()[2:] == ["3.00", "3.00", "4.00", "4.00"]
    charts.draw_scaling(records, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 0


def test_a_sweep_lists_the_worst_first_and_marks_only_noticeable_losses():
    def record(name, own, intelex, scikit_learn):
        times = {"jaxclf": own, "intelex": intelex, "scikit-learn": scikit_learn}
        measurements = [Measurement(who, "cpu", {"fit": [time]}) for who, time in times.items()]
        return Record("sweep-svc", name, [1, 1], ["fit"], measurements)

    records = [record("won", 1, 2, 3), record("lost", 1, 2, 0.5), record("brief", 0.01, 1, 0.001)]
    records.append(record("second", 1, 0.25, 2))
    lines = report.document({"versions": {}}, records).splitlines()
    rows = [(line.split()[1], "●" in line) for line in lines if "| fit " in line]
    assert rows == [("brief", False), ("second", False), ("lost", True), ("won", False)]


def test_growth_is_measured_from_each_models_first_case():
    def record(name, time, peak):
        ours = Measurement("jaxclf", "cpu", {"fit": [time]}, peak_mb=peak)
        return Record("tenfold", name, [1, 1], ["fit"], [ours])

    records = [record("a: usual", 1, 10), record("b: usual", 2, 30), record("b: more", 24, 80)]
    text = report.document({"versions": {}}, records)
    assert "| b: more | 24.00 s | 12.00 | +50 |" in " ".join(text.split())


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize("classes", [2, 4])
def test_the_recomputed_violation_follows_libsvms_tolerance(kernel, classes):
    problem = data.clusters(300, 0, 5, classes)
    for tol in 0.1, 1e-3:
        model = sklearn.svm.SVC(kernel=kernel, tol=tol).fit(problem.X, problem.y)
        assert tol / 10 < audits.violation(model, problem) < 1.05 * tol


def test_the_pytorch_peers_do_the_job():
    pytest.importorskip("torch")
    from benchmarks.torch_peers import TorchKNN, TorchNetwork

    problem = data.raw("wine").scaled(StandardScaler())
    expected = sklearn.neighbors.KNeighborsClassifier().fit(problem.X, problem.y)
    found = TorchKNN(5, "cpu").fit(problem.X, problem.y)
    np.testing.assert_array_equal(found.predict(problem.X_test), expected.predict(problem.X_test))
    network = TorchNetwork(50, 30, 20, "cpu").fit(problem.X, problem.y)
    assert np.mean(network.predict(problem.X_test) == problem.y_test) > 0.9
