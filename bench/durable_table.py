"""The library's targets, and a Markdown table of how the samples compare with them."""

from statistics import median
from typing import NamedTuple

from bench.durable_measures import OURS
from bench.other_writers import LIBRARIES, WRITERS

_MIB = 1 << 20


class Row(NamedTuple):
    """One target: what was measured, the result, and the bound that the result must meet."""

    measure: str
    figures: str
    value: float
    target: float
    at_most: bool = False
    unit: str = "x"

    @property
    def met(self):
        return self.value <= self.target if self.at_most else self.value >= self.target

    def cells(self):
        target = f"{'at most' if self.at_most else 'at least'} {self.target:g}{self.unit}"
        value = f"{self.value:.{2 if self.unit == 'x' else 0}f}{self.unit}"
        return self.measure, self.figures, value, target, "met" if self.met else "**missed**"


def rows(times, other_samples, size_bytes, tiny):
    medians = {name: median(each) for name, each in (times.samples_s | other_samples).items()}

    def speed(measure, ours, theirs, target):
        rates = [size_bytes / medians[name] / 1e9 for name in (ours, theirs)]
        return Row(measure, "{:.2f} and {:.2f} GB/s".format(*rates), rates[0] / rates[1], target)

    def pace(measure, name):
        return Row(measure, "", 100 * medians[name], 80, unit="%")

    save, of_fio = OURS, 0.8 if tiny else 0.9
    best = min(medians.keys() & LIBRARIES, key=medians.get)
    fastest = min(medians.keys() & WRITERS, key=medians.get)
    among = " that was measured" if times.not_measured else ""
    stall_s, copy_s, extra_mib = medians["stall"], medians["copy"], medians["extra bytes"] / _MIB
    stalls = f"{1e3 * stall_s:.0f} and {1e3 * copy_s:.0f} ms"
    return [
        speed("Save, against fio", save, "fio", of_fio),
        speed("Save, against fio on huge pages", save, "fio on huge pages", of_fio),
        speed(f"Save, against the best library ({best})", save, best, 2),
        speed(f"Save, against the fastest other writer{among} ({fastest})", save, fastest, 1),
        Row("Background stall, against a copy", stalls, stall_s / copy_s, 1.1, at_most=True),
        pace("Pace of a pure Python loop", "python pace"),
        pace("Pace of a loop of torch operations", "torch pace"),
        Row("Extra memory of a save", "", extra_mib, 256, at_most=True, unit=" MiB"),
    ]


def markdown(rows_by_bank):
    heads = ("Measure", "Ours and theirs", "Result", "Target", "Outcome")
    return _by_bank(heads, {bank: map(Row.cells, each) for bank, each in rows_by_bank.items()})


def writers_markdown(speeds_by_bank):
    return _by_bank(("Contender", "Speed", "Our speed ÷ theirs", "Taken from"), speeds_by_bank)


def speeds(times, size_bytes):
    """Return the cells of a line for every contender, whether or not it has a time."""

    def rate(elapsed_s):
        return f"{size_bytes / elapsed_s / 1e9:.2f} GB/s"

    medians_s = {name: median(each_s) for name, each_s in times.samples_s.items()}
    lines = [
        (name, rate(medians_s[name]), f"{medians_s[name] / medians_s[OURS]:.2f}", "All rounds")
        for name in sorted(medians_s, key=medians_s.get)
    ]
    for name, (theirs_s, ours_s) in sorted(times.retired_s.items(), key=lambda item: item[1]):
        lines.append((name, rate(theirs_s), f"{theirs_s / ours_s:.2f}", "The warm-up round"))
    for name, limit_s in times.stopped_s.items():
        lines.append((name, f"under {rate(limit_s)}", "", f"Stopped after {limit_s:.0f} s"))
    return lines + [(name, "**not measured**", "", why) for name, why in times.not_measured.items()]


def _by_bank(heads, cells_by_bank):
    lines = [("Bank", *heads), ("---",) * (1 + len(heads))]
    for bank, bank_cells in cells_by_bank.items():
        lines += [("" if n else bank, *cells) for n, cells in enumerate(bank_cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
