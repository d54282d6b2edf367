"""Results as Markdown tables, padded so that they also read well in a terminal."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.measure import Measurement
from benchmarks.results import Figure, Record, seconds

QUALITY_FORMATS = {"accuracy": ".4f", "violation": ".2g", "growth_mb": ".0f"}
Row = dict[str, str]


def case_table(record: Record) -> str:
    """Everything measured on one case, a row for each contestant."""
    rows = []
    for m in record.measurements:
        row = {record.case: label(m)}
        for phase in record.phases:
            row[f"first {phase}"] = _time(seconds(m, phase, first=True))
            row[f"warm {phase}"] = _time(seconds(m, phase))
            if m in record.ours:
                row[f"{phase} × fastest peer"] = _times(record.ratio(m, phase))
        rows.append(row | _footprint(m))
    errors = [f"{label(m)} failed: {m.error}" for m in record.measurements if m.error]
    return "\n".join([_table(rows), *errors])


def document(machine: dict[str, Any], records: list[Record]) -> str:
    """Every suite: its times and ratios, and then each contestant's accuracy and memory."""
    facts = {name: value for name, value in machine.items() if name != "versions" and value}
    parts = [", ".join(f"{name} {value}" for name, value in (facts | machine["versions"]).items())]
    for suite, cases in by_suite(records).items():
        parts.append(f"### {suite}")
        for phase in dict.fromkeys(phase for record in cases for phase in record.phases):
            timed = [record for record in cases if phase in record.phases]
            parts.append(_table([*(_time_row(r, phase) for r in timed), *_mean_row(timed, phase)]))
        parts.append(_footprint_table(cases))
    return "\n\n".join(parts) + "\n"


def by_suite(records: list[Record]) -> dict[str, list[Record]]:
    suites: dict[str, list[Record]] = {}
    for record in records:
        suites.setdefault(record.suite, []).append(record)
    return suites


def label(measurement: Measurement) -> str:
    return measurement.contestant + _suffix(measurement)


def _suffix(measurement: Measurement) -> str:
    return " (GPU)" if measurement.device == "gpu" else ""


def _ratios(record: Record, phase: str) -> Iterator[tuple[str, Figure | None]]:
    for m in record.ours:
        yield f"× fastest peer{_suffix(m)}", record.ratio(m, phase)
        yield f"× scikit-learn{_suffix(m)}", record.ratio(m, phase, peer="scikit-learn")
        yield f"first call × fastest peer's{_suffix(m)}", record.ratio(m, phase, first=True)


def _time_row(record: Record, phase: str) -> Row:
    row = {phase: record.case}
    row |= {f"{label(m)} first call": _time(seconds(m, phase, first=True)) for m in record.ours}
    row |= {
        label(m): "failed" if m.error else _time(seconds(m, phase)) for m in record.measurements
    }
    return row | {column: _times(ratio) for column, ratio in _ratios(record, phase)}


def _mean_row(records: list[Record], phase: str) -> list[Row]:
    """A mean is given only where every case has the ratio, so that a failure cannot raise it."""
    ratios = [dict(_ratios(record, phase)) for record in records]
    means = {}
    for column in ratios[0]:
        figures = [figure for row in ratios if (figure := row.get(column))]
        if len(figures) == len(records) > 1:
            mean = statistics.geometric_mean(figure.value for figure in figures)
            means[column] = _times(Figure(mean, any(f.is_lower_bound for f in figures)))
    return [{phase: "geometric mean", **means}] if means else []


def _footprint(m: Measurement) -> Row:
    row = {name: format(value, QUALITY_FORMATS[name]) for name, value in m.quality.items()}
    return row if m.peak_mb is None else row | {"peak MB": f"{m.peak_mb:.0f}"}


def _footprint_table(records: list[Record]) -> str:
    measurements = [m for record in records for m in record.measurements]
    names = dict.fromkeys(name for m in measurements for name in _footprint(m))

    def cell(m: Measurement) -> str:
        return " / ".join(_footprint(m).get(name, "–") for name in names)

    title = " / ".join(names)
    rows = [{title: r.case} | {label(m): cell(m) for m in r.measurements} for r in records]
    accuracies: dict[str, list[float]] = {}
    for m in measurements:
        if "accuracy" in m.quality:
            accuracies.setdefault(label(m), []).append(m.quality["accuracy"])
    means = {
        name: f"{statistics.fmean(values):.4f}"
        for name, values in accuracies.items()
        if len(values) == len(records) > 1
    }
    return _table([*rows, {title: "mean accuracy", **means}] if means else rows)


def _time(figure: Figure | None) -> str:
    if figure is None:
        return ""
    text = f"{figure.value:.2f} s" if figure.value >= 0.9995 else f"{figure.value * 1e3:.3g} ms"
    return f"> {figure.value:.3g} s" if figure.is_lower_bound else text


def _times(figure: Figure | None) -> str:
    return "" if figure is None else f"{'> ' if figure.is_lower_bound else ''}{figure.value:.2f}"


def _table(rows: list[Row]) -> str:
    """Columns keep the order of the fullest row; one that is empty throughout is left out."""
    fullest_first = sorted(rows, key=len, reverse=True)
    columns = dict.fromkeys(column for row in fullest_first for column in row)
    widths = {
        column: max(len(column), *(len(row.get(column, "")) for row in rows))
        for column in columns
        if any(row.get(column) for row in rows)
    }
    lines = [{c: c for c in widths}, {c: "-" * width for c, width in widths.items()}, *rows]
    return "\n".join(
        "| " + " | ".join(line.get(c, "").ljust(width) for c, width in widths.items()) + " |"
        for line in lines
    )
