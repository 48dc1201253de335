"""The library's targets, and a Markdown table of how the samples compare with them."""

from statistics import median
from typing import NamedTuple

from bench.durable_measures import LIBRARIES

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


def rows(samples, size_bytes, tiny):
    medians = {name: median(values) for name, values in samples.items()}

    def speed(measure, ours, theirs, target):
        rates = [size_bytes / medians[name] / 1e9 for name in (ours, theirs)]
        return Row(measure, "{:.2f} and {:.2f} GB/s".format(*rates), rates[0] / rates[1], target)

    def pace(measure, name):
        return Row(measure, "", 100 * medians[name], 80, unit="%")

    save, of_fio = "durabench.save", 0.4 if tiny else 0.9
    best = min(medians.keys() & LIBRARIES, key=medians.get)
    stall_s, copy_s, extra_mib = medians["stall"], medians["copy"], medians["extra bytes"] / _MIB
    stalls = f"{1e3 * stall_s:.0f} and {1e3 * copy_s:.0f} ms"
    return [
        speed("Save, against fio", save, "fio", of_fio),
        speed("Save, against fio on huge pages", save, "fio on huge pages", of_fio),
        speed(f"Save, against the best library ({best})", save, best, 2),
        Row("Background stall, against a copy", stalls, stall_s / copy_s, 1.3, at_most=True),
        pace("Pace of a pure Python loop", "python pace"),
        pace("Pace of a loop of torch operations", "torch pace"),
        speed("Cold load, against torch.load", "durabench.load", "torch.load", 1 if tiny else 2),
        Row("Extra memory of a save", "", extra_mib, 256, at_most=True, unit=" MiB"),
    ]


def markdown(rows_by_bank):
    lines = [("Bank", "Measure", "Ours and theirs", "Result", "Target", "Outcome"), ("---",) * 6]
    for bank, bank_rows in rows_by_bank.items():
        lines += [("" if n else bank, *row.cells()) for n, row in enumerate(bank_rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
