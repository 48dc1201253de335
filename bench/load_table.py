"""The targets of a cold load, and a Markdown table of every loader's time."""

from statistics import median

from bench.durable_table import Row
from bench.load_contenders import LOADERS, NAMED, OURS
from bench.load_measures import FIO, FLOOR

_OF_FIO = 0.9
_OF_FLOOR = 1.2


def _speed_ratios(times, name):
    """Return our speed divided by a contender's, for each round."""
    pairs = zip(times.samples_s[name], times.samples_s[OURS], strict=True)
    return [theirs_s / ours_s for theirs_s, ours_s in pairs]


def rows(times, size_bytes):
    medians_s = {name: median(samples_s) for name, samples_s in times.samples_s.items()}

    def speed(name, target, measure=None):
        rates = "{:.2f} and {:.2f} GB/s".format(
            *(size_bytes / medians_s[each] / 1e9 for each in (OURS, name))
        )
        ratio = median(_speed_ratios(times, name))
        return Row(f"Cold load speed ÷ {measure or name}", rates, ratio, target)

    found = []
    for name in FIO:
        if medians_s[FLOOR] < medians_s[name]:
            found.append(speed(name, _OF_FIO))
        else:
            figures = f"{1e3 * medians_s[OURS]:.0f} and {1e3 * medians_s[FLOOR]:.0f} ms"
            ratio = 1 / median(_speed_ratios(times, FLOOR))
            measure = f"Cold load time ÷ {FLOOR}, which is slower than {name}"
            found.append(Row(measure, figures, ratio, _OF_FLOOR, at_most=True))
    found += [speed(name, 1) for name in NAMED]
    if others := [name for name in medians_s if name in LOADERS and name not in (OURS, *NAMED)]:
        best = min(others, key=medians_s.get)
        among = " that was measured" if times.not_measured else ""
        found.append(speed(best, 1, f"the fastest other loader{among} ({best})"))
    return found


def contenders_markdown(times_by_bank):
    lines = [("Bank", "Contender", "Time", "Our speed ÷ theirs", "Over the rounds"), ("---",) * 5]
    for bank, times in times_by_bank.items():
        cells = []
        for name, samples_s in sorted(times.samples_s.items(), key=lambda item: median(item[1])):
            ratios = _speed_ratios(times, name)
            compared = (f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}")
            cells.append(
                (
                    name,
                    f"{1e3 * median(samples_s):.0f} ms",
                    *(("", "") if name == OURS else compared),
                )
            )
        for name, (theirs_s, ours_s) in sorted(times.retired_s.items(), key=lambda item: item[1]):
            cells.append(
                (name, f"{1e3 * theirs_s:.0f} ms", f"{theirs_s / ours_s:.2f}", "First round only")
            )
        cells += [(name, "**not measured**", "", why) for name, why in times.not_measured.items()]
        lines += [("" if number else bank, *each) for number, each in enumerate(cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
