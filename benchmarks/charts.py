"""Results as pictures."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contestants import OURS
from benchmarks.report import label, suffix
from benchmarks.results import Record, seconds

HEADLINES = {"svc": "SVC, fit", "knn": "k-NN, fit + predict", "basis": "Basis model, equal epochs"}


def draw_ratios(suites: dict[str, list[Record]], path: Path) -> None:
    """A bar for each case of the main suites: how many times faster than the fastest peer."""
    shown = {title: suites[suite] for suite, title in HEADLINES.items() if suite in suites}
    if not shown:
        return
    heights = [len(records) + 1 for records in shown.values()]
    figure = Figure(figsize=(8, 1 + 0.25 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for ax, (title, records) in zip(axes, shown.items(), strict=True):
        ratios = {
            record.case + suffix(m): ratio
            for record in records
            for m in record.ours
            if (ratio := record.ratio(m, record.phases[0]))
        }
        values = [ratio.value for ratio in ratios.values()]
        bars = ax.barh(list(ratios), values, color=["C0" if v >= 1 else "C3" for v in values])
        texts = [f"{'> ' * r.is_lower_bound}{r.value:.1f}×" for r in ratios.values()]
        ax.bar_label(bars, texts, padding=3)
        ax.axvline(1, color="black", linewidth=1)
        ax.invert_yaxis()
        ax.margins(x=0.1)
        ax.set_title(title, loc="left")
    axes[-1].set_xlabel("times faster than the fastest peer, warm")
    figure.savefig(path, dpi=110)


def draw_scaling(records: list[Record], path: Path) -> None:
    """Time against size, a panel for each model: the crossings show where a GPU starts to win."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for record in records:
        lines = panels.setdefault(record.case.split(",")[0], {})
        for m in record.measurements:
            time = seconds(m, record.phases[0])
            if time and not time.is_lower_bound:
                lines.setdefault(label(m), []).append((record.shape[0], time.value))
    if not panels:
        return
    figure = Figure(figsize=(4.5 * len(panels), 4), layout="constrained")
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (title, lines) in zip(axes, panels.items(), strict=True):
        for name, points in lines.items():
            style = f"C{names.index(name) % 10}" + ("o-" if name.startswith(OURS) else ".--")
            ax.loglog(*zip(*points, strict=True), style, label=name)
        ax.set(title=title, xlabel="training rows", ylabel="seconds, warm fit + predict")
        ax.legend()
    figure.savefig(path, dpi=110)
