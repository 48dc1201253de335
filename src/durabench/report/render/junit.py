"""The recovery grid as JUnit XML, with a suite for each target and a case for each strategy and fault.

An unsafe cell is a failure, and an unknown one is an error. Nothing is ever skipped, because a CI server
shows a skipped case as a pass.
"""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from durabench.records.cells import CellResult, Level
from durabench.report.analysis.failures import Failure, failures
from durabench.report.labels import coverage, row_name
from durabench.report.load.results import Results
from durabench.report.sections.failures import failure_facts, failure_headline, replay_command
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
    for cell in safety.cells:
        name = cell.row.target
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=printable(name))
        suites[name].append(_case(cell, judges_saver_alone(safety.targets)))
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


def _case(cell: CellResult, saver_alone: bool) -> Element:
    classname = printable(f"{row_name(cell.row)} on {cell.row.target}")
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
    searches = (f"{search.verdict}: {coverage(search)}" for search in cell.searches)
    SubElement(case, "system-out").text = _lines(*searches, SAVER_ALONE if saver_alone else "")
    return case


def _description(failure: Failure) -> str:
    facts = (f"{name}: {text}" for name, text in failure_facts(failure))
    return _lines(failure_headline(failure), *facts, replay_command(failure))


def _lines(*lines: str) -> str:
    return "\n".join(printable(line) for line in lines if line)
