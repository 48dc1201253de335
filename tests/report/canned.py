"""Builds made-up result files, whose right reports are known."""

import io
import json

from rich.console import Console

from durabench.records.host_load import HostLoad
from durabench.records.schema import (
    BankFacts,
    Baseline,
    End,
    Event,
    Machine,
    MountFacts,
    Outcome,
    Run,
    Target,
    Timing,
    Trial,
)
from durabench.records.sizes import GIB, MIB
from durabench.report.load.results import load_results

DISK = Target(name="disk", filesystem="ext4", mount_options="rw,relatime", device="/dev/vda")
MEMORY = Target(name="memory", filesystem="tmpfs", volatile=True)
JITTER = (1.0, 1.02, 0.98, 1.01, 0.99)
QUIET = HostLoad(
    window_s=10, cores=2, own_cpu_s=9, other_cpu_s=0.2, own_io_bytes=GIB, other_io_bytes=MIB
)
BUSY = QUIET.model_copy(update={"own_cpu_s": 5, "other_cpu_s": 15})
BUSY_DISK = QUIET.model_copy(update={"other_io_bytes": 2 * GIB})


def under(load, records):
    """Return timings or baselines as if they were taken under this load."""
    return [record.model_copy(update={"load": load}) for record in records]


def image(filesystem):
    return Target(name=f"{filesystem} image", filesystem=filesystem, image=True)


def run(**changes):
    fields = {
        "command": "run",
        "started_at": "2026-01-02T03:04:05+00:00",
        "bank": BankFacts(shape="transformer", size_bytes=2 * GIB, tensors=600),
        "machine": Machine(kernel="6.8", cpu="Xeon", cores=8, libraries={"torch": "2.13.0"}),
    }
    return Run(**fields | changes)


def cell(strategy, target=DISK, **changes):
    fields = {"target": target.name, "filesystem": target.filesystem, "strategy": strategy}
    return fields | {"format": "torch", "size_bytes": 2 * GIB} | changes


def timings(strategy, stall_s, durable_s=None, target=DISK, jitter=JITTER, **changes):
    durable_s = durable_s or stall_s
    ack_s = durable_s if "async" in strategy else stall_s
    fields = {
        "restore_s": 1.5,
        "restore_cold": True,
        "extra_memory_bytes": 2 * GIB if "async" in strategy else 32 * MIB,
        "peak_disk_bytes": 4 * GIB,
        "phases_s": {"write": ack_s * 0.6, "file_flush": ack_s * 0.3 if "fsync" in strategy else 0},
    }
    return [
        Timing(
            **cell(strategy, target) | fields | changes,
            round=number,
            stall_s=stall_s * factor,
            ack_s=ack_s * factor,
            durable_s=durable_s * factor,
        )
        for number, factor in enumerate(jitter)
    ]


def baselines(write_s=0.4, flush_s=0.1, io_mode="direct", target=DISK):
    place = {"target": target.name, "filesystem": target.filesystem, "size_bytes": 2 * GIB}
    return [
        Baseline(**place, round=number, write_s=write_s * f, flush_s=flush_s * f, io_mode=io_mode)
        for number, f in enumerate(JITTER)
    ]


def events(script):
    """Make events from text such as ``begin 1; write a; rename a b; ack 1``, at positions 1, 2..."""
    made = []
    for position, phrase in enumerate(script.split(";"), start=1):
        word, *rest = phrase.split()
        if word in ("begin", "ack"):
            made.append(Event(position=position, kind=word, label=f"step {rest[0]}", step=rest[0]))
        else:
            label = f"{word} {' -> '.join(rest)}"
            made.append(Event(position=position, kind="call", label=label, action=word, paths=rest))
    return made


def saves(*phrases, steps=2):
    """Make the same calls in each of several saves. ``{n}`` is the step, ``{old}`` the one before."""
    one = "; ".join(["begin {n}", *phrases, "ack {n}"])
    return events("; ".join(one.format(n=n, old=n - 1) for n in range(1, steps + 1)))


OVERWRITING = saves("open model.pt", "write model.pt", "close model.pt")


def search(strategy, fault, verdicts, engine=None, target=DISK, total=None, **changes):
    """Return a state for each verdict, at successive calls of an overwriting save, and their trial."""
    engine = engine or ("block" if fault == "power-cut" else "live")
    fields = cell(strategy, target, size_bytes=4 * MIB) | {"fault": fault, "engine": engine}
    fields |= {key: changes.pop(key) for key in ("size_bytes", "ranks", "format") if key in changes}
    trial = "-".join(map(str, fields.values()))
    outcomes = [
        Outcome(
            **fields
            | {"verdict": verdict, "trial": trial, "position": place % 10 + 1, "acked_step": 0}
            | {"replay": None if engine == "live" else {"state": place}}
            | {"point": f"before call {place + 1}"}
            | {"detail": "" if verdict == "intact" else "load raised EOFError"}
            | changes
        )
        for place, verdict in enumerate(verdicts)
    ]
    tried = len(outcomes)
    counts = {"states_tried": tried, "states_total": total or tried}
    return [*outcomes, Trial(**fields, id=trial, events=OVERWRITING, **counts)]


BOUND = "before each flush and rename"


def bounded(strategy, fault, verdicts, bound=None, same=0, scenario="", **changes):
    """Return a search that states its bound, which by default is the states that it tried."""
    *outcomes, trial = search(strategy, fault, verdicts, scenario=scenario, **changes)
    bound = bound or len(verdicts)
    name = f"{trial.id}{scenario}"
    facts = {"required_total": bound, "required_tried": min(bound, len(verdicts))}
    facts |= {"id": name, "bound": BOUND, "states_same": same, "scenario": scenario}
    outcomes = [o.model_copy(update={"trial": o.trial and name}) for o in outcomes]
    return [*outcomes, trial.model_copy(update=facts)]


def control(strategy, verdict="intact", target=DISK, **changes):
    fields = cell(strategy, target, size_bytes=MIB) | changes
    return [Outcome(**fields, fault="none", engine="live", verdict=verdict)]


def crashed(strategy, target=DISK, none="intact", ranks=1, **verdicts):
    """Return the control run and all three faults, intact unless named. ``None`` leaves one out."""
    records = control(strategy, none, target, ranks=ranks) if none else []
    for fault in ("kill", "io-error", "power-cut"):
        if verdict := verdicts.get(fault.replace("-", "_"), "intact"):
            states = ["intact", verdict, verdict, "intact"]
            records += search(strategy, fault, states, target=target, ranks=ranks)
    return records


def typical(target=DISK, slowdown=1.0):
    return [
        target,
        *baselines(target=target),
        *timings("overwrite", 0.6 * slowdown, 0.65 * slowdown, target),
        *timings("durable", 0.8 * slowdown, target=target),
        *timings("durable+async", 0.1 * slowdown, 1.0 * slowdown, target),
        *crashed("overwrite", target, kill="lost", io_error="lost", power_cut="corrupt"),
        *crashed("durable", target),
        *crashed("durable+async", target),
    ]


def as_dict(record):
    return record.model_dump(mode="json")


def write(path, records, status="complete", **run_fields):
    """``status=None`` leaves the end out, as a killed run does."""
    ending = [End(status=status, elapsed_s=1)] if status else []
    lines = []
    for number, record in enumerate([run(**run_fields), *records, *ending]):
        fields = as_dict(record)
        lines.append(fields | {"id": str(number)} if fields.get("id") == "" else fields)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def loaded(folder, records, **more):
    return load_results([write(folder / "result.jsonl", records, **more)])


def crowded():
    """Return sixty rows: twenty strategies on three targets."""
    options = ("", "+fsync", "+fsync+dirsync", "+async", "+fsync+dirsync+async")
    names = [p + o for p in ("overwrite", "new-file", "rename", "marker") for o in options]
    records = []
    for slowdown, target in enumerate((DISK, image("xfs"), image("btrfs")), start=2):
        records += [target, *baselines(target=target)]
        for place, name in enumerate(names):
            time_s = (1 + place * 7 % 11 / 6) * slowdown / 2
            stall_s = time_s / (9 if "async" in name else 1 if "fsync" in name else 1.3)
            kill = "lost" if "overwrite" in name else "intact"
            cut = kill if "dirsync" in name or kill == "lost" else "rolled-back"
            records += timings(name, stall_s, time_s, target)
            records += crashed(name, target, kill=kill, io_error=kill, power_cut=cut)
    return records


#: Markup, mathematics, a terminal's escape, a formula, a shell's substitution and other scripts.
AWKWARD = '=<img src=x>|*a* [b](c) $x^$ $(id) `d` "\x1b[2J\n[red]数据'


def awkward():
    """Return records in which every text that a user chooses is ``AWKWARD``."""
    target = DISK.model_copy(update={"name": AWKWARD})
    name = f"{AWKWARD}:Saver"
    failing = search(name, "power-cut", ["lost"], target=target, detail=AWKWARD, point=AWKWARD)
    return [*typical(target), *timings(name, 1, target=target), *failing]


def printed(renderable, width=200):
    console = Console(width=width, file=io.StringIO())
    console.print(renderable)
    return console.file.getvalue()


def mount(name="nas", access="served", **facts):
    """Return a mount that keeps a careful save under every fault, unless ``facts`` say otherwise."""
    known = {"survives_client_loss": True, "client_remedy": "Mend the client."}
    if access == "served":
        known |= {"survives_power_cut": True, "on_link_loss": "arrives"}
        known |= {"server_remedy": "Mend the server."}
    return Target(name=name, filesystem=name, mount=MountFacts(access=access, **known | facts))


def crashed_on_a_mount(strategy, target, **verdicts):
    """Return what ``crashed`` does, with the mount engine's faults. Those fail after the last save."""
    local = {fault: verdicts.get(fault, "intact") for fault in ("kill", "io_error")}
    records = crashed(strategy, target, power_cut=None, **local)
    for fault in ("power-cut", "client-loss", "link-loss"):
        if verdict := verdicts.get(fault.replace("-", "_"), "intact"):
            last = {"position": len(OVERWRITING), "acked_step": 2}
            records += search(strategy, fault, [verdict], "mount", target, **last)
    return records
