"""Results as Markdown tables, padded so that they also read well in a terminal."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.measure import Measurement
from benchmarks.results import Figure, Record, seconds

QUALITY_FORMATS = {"accuracy": ".4f", "violation": ".2g", "growth_mb": ".0f", "with_coef_mb": ".0f"}
# Below this, a loss to scikit-learn is not marked.
NOTICEABLE_SECONDS = 0.05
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
        tables = {"sweep": _ranking, "tenfold": _growth}.get(suite.split("-")[0], _phase_tables)
        parts += [f"### {suite}", *_summary(cases), *tables(cases), _footprint_table(cases)]
    return "\n\n".join(parts) + "\n"


def by_suite(records: list[Record]) -> dict[str, list[Record]]:
    suites: dict[str, list[Record]] = {}
    for record in records:
        suites.setdefault(record.suite, []).append(record)
    return suites


def label(measurement: Measurement) -> str:
    return measurement.contestant + suffix(measurement)


def suffix(measurement: Measurement) -> str:
    return " (GPU)" if measurement.device == "gpu" else ""


def _summary(records: list[Record]) -> Iterator[str]:
    """For the everyday suites, a row for each setting, over all tables."""
    settings: dict[str, list[tuple[Record, Measurement]]] = {}
    for record in records:
        for m in record.ours if record.peer_floor else ():
            if record.ratio(m, record.phases[0]):
                setting = record.case.partition(", ")[2] + suffix(m)
                settings.setdefault(setting, []).append((record, m))
    rows = []
    for setting, cases in settings.items():
        phase = cases[0][0].phases[0]
        warm, first = ([r.ratio(m, phase, first=f).value for r, m in cases] for f in (False, True))
        waits = [runs[0] - min(runs) for _, m in cases if (runs := m.runs("fit+predict"))]
        rows.append(
            {
                phase: setting,
                "tables": str(len(cases)),
                "× fastest peer": f"{statistics.geometric_mean(warm):.2f}",
                "lowest": f"{min(warm):.2f}",
                "first call × fastest peer's": f"{statistics.geometric_mean(first):.2f}",
                "first call's extra time": _time(Figure(statistics.fmean(waits), False)),
                "longest": _time(Figure(max(waits), False)),
            }
        )
    if rows:
        yield _table(rows)


def _phase_tables(records: list[Record]) -> Iterator[str]:
    for phase in dict.fromkeys(phase for record in records for phase in record.phases):
        timed = [record for record in records if phase in record.phases]
        rows = [{phase: record.case} | _time_row(record, phase) for record in timed]
        yield _table([*rows, *_mean_row(timed, phase)])


def _ranking(records: list[Record]) -> Iterator[str]:
    """Every phase of every case, the worst ratio first and a failure before that."""

    def worst_ratio(entry: tuple[Record, str]) -> float:
        record, phase = entry
        return min((record.ratio(m, phase) or Figure(0, False)).value for m in record.ours)

    entries = sorted(((r, phase) for r in records for phase in r.phases), key=worst_ratio)
    rows = [
        {"case": r.case, "phase": phase, "slow": "●" * _is_slow(r, phase)} | _time_row(r, phase)
        for r, phase in entries
    ]
    yield (
        f"● marks the {sum(bool(row['slow']) for row in rows)} of {len(rows)} that take over "
        f"{NOTICEABLE_SECONDS * 1e3:.0f} ms when warm and are slower than scikit-learn."
    )
    yield _table(rows)


def _is_slow(record: Record, phase: str) -> bool:
    for m in record.ours:
        time, ratio = seconds(m, phase), record.ratio(m, phase, peer="scikit-learn")
        if m.was_stopped(phase) or (
            time and ratio and time.value > NOTICEABLE_SECONDS and ratio.value < 1
        ):
            return True
    return False


def _growth(records: list[Record]) -> Iterator[str]:
    """Times as multiples of those in the model's first case, and memory beyond that case's."""
    usual: dict[tuple[str, str], dict[str, float]] = {}
    rows = []
    for record in records:
        for m in record.ours:
            row = {"case": record.case + suffix(m)}
            first = usual.setdefault((record.case.split(":")[0], m.device), {})
            for phase in record.phases:
                row[phase] = _time(time := seconds(m, phase))
                if time:
                    growth = time.value / first.setdefault(phase, time.value)
                    row[f"{phase} growth"] = _times(time._replace(value=growth))
            if m.peak_mb is not None:
                row["peak MB growth"] = f"{m.peak_mb - first.setdefault('peak', m.peak_mb):+.0f}"
            rows.append(row)
    yield _table(rows)


def _ratios(record: Record, phase: str) -> Iterator[tuple[str, Figure | None]]:
    for m in record.ours:
        yield f"× fastest peer{suffix(m)}", record.ratio(m, phase)
        yield f"× scikit-learn{suffix(m)}", record.ratio(m, phase, peer="scikit-learn")
        yield f"first call × fastest peer's{suffix(m)}", record.ratio(m, phase, first=True)


def _time_row(record: Record, phase: str) -> Row:
    row = {f"{label(m)} first call": _time(seconds(m, phase, first=True)) for m in record.ours}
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
