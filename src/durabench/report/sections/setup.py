"""What was run, on which machine and on which storage."""

from durabench.records.results import ResultFile
from durabench.records.schema import BankFacts, Run, Target
from durabench.report.analysis.load_summary import LoadSummary
from durabench.report.blocks import Section, Table, TableRow
from durabench.report.load.results import Results
from durabench.report.sections.mounts import mount_blocks
from durabench.report.wording import counted, listed, size

#: An ISO 8601 time begins with its date.
_DATE = slice(len("YYYY-MM-DD"))


def headline(results: Results) -> str:
    """Say in one line what was run, and when."""
    files = results.sources
    parts = []
    if banks := [_bank_in_brief(file.run.bank) for file in files if file.run.bank]:
        parts.append(listed(banks))
    if saves := sum(len(file.timings) for file in files):
        parts.append(counted(saves, "timed save"))
    states = sum(outcome.verdict.tested for file in files for outcome in file.outcomes)
    parts.append(counted(states, "crash state"))
    if dates := listed(file.run.started_at[_DATE] for file in files):
        parts.append(dates)
    return ", ".join(parts)


def _bank_in_brief(bank: BankFacts) -> str:
    text = f"{size(bank.size_bytes)} {bank.kind}"
    return text if bank.scale is None else f"{text} (scale {bank.scale:.3g})"


def _bank_in_full(bank: BankFacts) -> str:
    text = f"{bank.kind}, {size(bank.size_bytes)}, {counted(bank.tensors, 'tensor')}"
    return text if bank.scale is None else f"{text}, {bank.scale:.3g} of the real model"


def run_facts(file: ResultFile) -> dict[str, str]:
    """Return all that may explain a difference between two runs, apart from their targets."""
    machine = file.run.machine
    return _known(_main_facts(file) | machine.dirty_pages | machine.libraries)


def _main_facts(file: ResultFile) -> dict[str, str]:
    run, machine = file.run, file.run.machine
    return {
        "Command": run.command,
        "Workload": run.workload,
        "Bank": _bank_in_full(run.bank) if run.bank else "",
        "Rounds": _rounds(run),
        "Seed": str(run.seed),
        "System": machine.system,
        "Kernel": machine.kernel,
        "Processor": machine.cpu,
        "Cores": str(machine.cores or ""),
        "Memory": size(machine.memory_bytes) if machine.memory_bytes else "",
        "Host load": str(LoadSummary.of(file)) if file.timings else "",
    }


def _rounds(run: Run) -> str:
    if run.most_rounds:
        return f"{run.rounds} to {run.most_rounds}, as needed"
    return str(run.rounds or "")


def target_facts(target: Target) -> dict[str, str]:
    device = target.device
    if target.image:
        device = "loop image"
    elif target.volatile:
        device = "memory"
    facts = {
        "Target": target.name,
        "Filesystem": target.filesystem,
        "Mount options": target.mount_options,
        "Device": device,
        "Write cache": target.write_cache,
    }
    return _known(facts)


def _known(facts: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in facts.items() if value}


def setup_section(results: Results) -> list[Section]:
    blocks = (
        b for file in results.sources for b in (_setup_table(file), *mount_blocks(file.targets))
    )
    return [Section("Set-up", list(blocks))]


def _setup_table(file: ResultFile) -> Table:
    rows: list[TableRow] = [["Started", file.run.started_at], ["Status", file.status]]
    for name, target in file.targets.items():
        facts = (f"{fact.lower()} {v}" for fact, v in target_facts(target).items() if v != name)
        rows.append([name, "; ".join(facts)])
    rows += [[name, value] for name, value in _known(_main_facts(file)).items()]
    machine = file.run.machine
    for title, values in (("Dirty pages", machine.dirty_pages), ("Versions", machine.libraries)):
        if values:
            rows.append([title, ", ".join(f"{name} {value}" for name, value in values.items())])
    return Table(["Fact", "Value"], rows, caption=file.path.name)
