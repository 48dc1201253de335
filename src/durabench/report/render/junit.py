"""The recovery grid as JUnit XML, with a suite for each target and a case for each strategy and fault.

An unsafe cell is a failure, and an unknown one is an error. Nothing is ever skipped, because a CI server
shows a skipped case as a pass.
"""

from collections.abc import Mapping
from pathlib import PurePosixPath
from textwrap import indent
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from durabench.records.cells import CellResult, Level, Row
from durabench.records.schema import Note, Target
from durabench.report.analysis.coverage import search_groups
from durabench.report.analysis.failures import Failure, failures
from durabench.report.analysis.leaks import leak_warnings
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.sections.coverage import group_lines
from durabench.report.sections.failures import (
    code_to_add,
    failure_facts,
    failure_headline,
    replay_command,
)
from durabench.report.sections.mounts import limits_of_mounts
from durabench.report.sections.safety import SAVER_ALONE, judges_saver_alone
from durabench.report.sections.warnings import incomplete_run_lines
from durabench.report.wording import printable

#: The attributes that count a suite's elements, each with the tag that it counts.
_COUNTED_TAGS = {
    "tests": "testcase",
    "failures": "failure",
    "errors": "error",
    "skipped": "skipped",
}


def junit_xml(results: Results) -> str:
    root, safety = Element("testsuites", name="durabench"), results.safety
    suites: dict[str, Element] = {}
    stable_names = stable_target_names(safety.targets)
    for cell in safety.cells:
        name = stable_names[cell.row.target]
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=printable(name))
        leaks = (leak for file in results.sources for leak in file.leaks)
        warnings = leak_warnings(leak for leak in leaks if Row.of(leak) == cell.row)
        suites[name].append(_case(cell, name, judges_saver_alone(safety.targets), warnings))
    run_errors = [line.text for line in incomplete_run_lines(results)]
    if not (run_errors or safety.cells):
        run_errors = ["No crash state was judged."]
    if run_errors:
        suite = SubElement(root, "testsuite", name="run")
        for message in run_errors:
            case = SubElement(suite, "testcase", classname="durabench", name="finished")
            SubElement(case, "error", message=printable(message))
    for element in (root, *root):
        for attribute, tag in _COUNTED_TAGS.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def stable_target_names(targets: Mapping[str, Target]) -> dict[str, str]:
    """Return a distinct name for each target that holds no absolute path.

    A CI server follows a test from build to build by its name, and each build may run somewhere else.
    """
    names: dict[str, str] = {}
    for shown, target in targets.items():
        # A label, or the file that a target came from, stays around the name.
        name = short = shown.replace(target.name, _without_path(target))
        number = 1
        while name in names.values():
            number += 1
            name = f"{short} #{number}"
        names[shown] = name
    return names


def _without_path(target: Target) -> str:
    def last_part(name: str) -> str:
        path = PurePosixPath(name)
        return (path.name or "root") if path.is_absolute() else name

    if target.image:
        host = f" on {last_part(target.host_name)}" if target.host_name else ""
        return f"{target.filesystem} image{host}"
    return last_part(target.name) if target.asked else "scratch"


def _case(cell: CellResult, target_name: str, saver_alone: bool, warnings: list[Note]) -> Element:
    classname = printable(f"{row_name(cell.row)} on {target_name}")
    case = Element("testcase", classname=classname, name=cell.fault.value)
    if cell.level is Level.UNSAFE:
        found = failures(cell)
        message = printable(failure_headline(found[0]))
        element = SubElement(case, "failure", type=cell.verdict.value, message=message)
        element.text = "\n\n".join(map(_description, found))
    elif cell.level is Level.UNKNOWN:
        message = printable(f"unknown: {cell.gaps[0].message}")
        element = SubElement(case, "error", type=Level.UNKNOWN.value, message=message)
        element.text = "\n\n".join(_lines(gap.message, gap.command) for gap in cell.gaps)
    searches = (line for group in search_groups(cell) for line in group_lines(group))
    place = SAVER_ALONE if saver_alone else f"Target: {cell.row.target}"
    warned = (f"Warning: {note.message} {note.remedy}" for note in warnings)
    tested = {cell.row.target: cell.searches[0].target} if cell.searches else {}
    untested = (f"Not tested: {text}" for text in limits_of_mounts(tested))
    SubElement(case, "system-out").text = _lines(*searches, place, *untested, *warned)
    return case


def _description(failure: Failure) -> str:
    facts = (f"{name}: {text}" for name, text in failure_facts(failure))
    to_add = [
        line
        for order, code in code_to_add(failure)
        for line in (order, *indent(code, "    ").split("\n"))
    ]
    return _lines(failure_headline(failure), *facts, *to_add, replay_command(failure))


def _lines(*lines: str) -> str:
    return "\n".join(printable(line) for line in lines if line)
