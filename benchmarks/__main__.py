"""Run jaxclf beside its installed peers, and write JSON, Markdown tables and charts."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import joblib

from benchmarks import charts, report, results
from benchmarks.cases import GPU_SUITES, SUITES
from benchmarks.contestants import OURS
from benchmarks.jobs import Case
from benchmarks.measure import Measurement, Workers, preload
from benchmarks.results import Record
from jaxclf._core.devices import resolve


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)}")
    add("--cases", action="append", metavar="TEXT", help="only names with this in them; repeatable")
    add("--devices", default=["cpu"], type=lambda text: text.split(","), help="cpu, gpu or cpu,gpu")
    add("--limit", default=120.0, type=float, help="seconds for any one step of a first run (120)")
    add("--patience", default=15.0, type=float, help="the same for a peer that has lost (15)")
    add("--max-rows", type=int, help="cut every data set, to try the benchmark itself")
    add("--output", type=Path, default=Path(time.strftime("results/%Y%m%d-%H%M%S.json")))
    add("--report", nargs="+", type=Path, metavar="JSON", help="run nothing: join earlier results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if not set(arguments.devices) <= {"cpu", "gpu"}:
        parser.error("--devices takes cpu, gpu or cpu,gpu")
    try:
        for device in arguments.devices:
            resolve(device)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def select_cases(arguments: argparse.Namespace) -> list[tuple[str, Case]]:
    usual = [suite for suite in SUITES if "gpu" in arguments.devices or suite not in GPU_SUITES]
    return [
        (suite, case)
        for suite in arguments.suites or usual
        for case in SUITES[suite]()
        if any(text in case.name for text in arguments.cases or [""])
    ]


def time_limit(peers: list[Measurement], arguments: argparse.Namespace) -> float:
    """Once a peer has finished, another is waited for only while it could still be the fastest."""
    finished = [sum(m.runs("fit+predict")[:1]) for m in peers if not m.unfinished and not m.error]
    return min(arguments.limit, max(arguments.patience, min(finished, default=arguments.limit)))


def run_case(suite: str, case: Case, workers: Workers, arguments: argparse.Namespace) -> Record:
    data = case.load().head(arguments.max_rows, arguments.max_rows)
    name = case.name + " (stand-in data)" * data.stand_in + " (cut)" * bool(arguments.max_rows)
    record = Record(suite, name, list(data.X.shape), list(case.job.phases), [], case.job.peer_floor)
    with tempfile.TemporaryDirectory() as folder:
        data_file = Path(folder, "data")
        joblib.dump(case.form(data) if case.form else data, data_file)
        for contestant in case.lineup:
            if contestant.available(arguments.devices):
                peers = [m for m in record.measurements if m.contestant != OURS]
                limit = time_limit(peers, arguments)
                record.measurements.append(workers.measure(contestant, case.job, data_file, limit))
    return record


def run(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Record]]:
    cases = select_cases(arguments)
    if not cases:
        raise SystemExit(f"No case has {' or '.join(map(repr, arguments.cases))} in its name.")
    preload([contestant for _, case in cases for contestant in case.lineup])
    machine, records = results.describe_machine(arguments.devices), []
    with Workers() as workers:
        for number, (suite, case) in enumerate(cases, 1):
            print(f"\n[{number}/{len(cases)}] {suite}", flush=True)
            records.append(run_case(suite, case, workers, arguments))
            print(report.case_table(records[-1]), flush=True)
            results.write(arguments.output, machine, records)
    return machine, records


def main() -> None:
    arguments = parse_arguments()
    output = arguments.output
    machine, records = results.read(arguments.report) if arguments.report else run(arguments)
    results.write(output, machine, records)
    document, suites = report.document(machine, records), report.by_suite(records)
    output.with_suffix(".md").write_text(document)
    charts.draw_ratios(suites, output.with_suffix(".ratios.png"))
    charts.draw_scaling(suites.get("scaling", []), output.with_suffix(".scaling.png"))
    print(f"\n{document}\nWritten to {output.with_suffix('')}.*")
    if any(m.error or m.unfinished for record in records for m in record.ours):
        raise SystemExit("jaxclf failed or was stopped on some case.")


if __name__ == "__main__":
    main()
