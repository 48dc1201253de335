"""The recovery grid as JUnit XML: a suite for each target, a case for each strategy and fault."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from durabench.report.analysis.failures import Failure, failures
from durabench.report.analysis.grid import Finding, Grid
from durabench.report.load.results import Results
from durabench.report.sections.recovery import coverage
from durabench.report.sections.warnings import unfinished
from durabench.report.wording import printable

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_xml(results: Results) -> str:
    """An untested cell is skipped, and a run that was cut short or judged nothing is an error."""
    root = Element("testsuites", name="durabench")
    suites: dict[str, Element] = {}
    findings = Grid(results).findings
    for finding in findings:
        name = finding.row.target
        if name not in suites:
            suites[name] = SubElement(root, "testsuite", name=printable(name))
        suites[name].append(_case(finding))
    troubles = [line.text for line in unfinished(results)]
    if troubles := troubles or ["No crash state was judged."] * (not findings):
        suite = SubElement(root, "testsuite", name="run")
        for trouble in troubles:
            case = SubElement(suite, "testcase", classname="durabench", name="finished")
            SubElement(case, "error", message=printable(trouble))
    for element in (root, *root):
        for attribute, tag in _COUNTED.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def _case(finding: Finding) -> Element:
    classname = printable(f"{finding.row.name} on {finding.row.target}")
    case = Element("testcase", classname=classname, name=finding.fault.value)
    if found := failures(finding):
        message = printable(found[0].headline)
        element = SubElement(case, "failure", type=finding.verdict.value, message=message)
        element.text = "\n\n".join(map(_account, found))
    elif finding.reasons:
        message = printable(f"{finding.verdict}: {finding.reasons[0]}")
        SubElement(case, "skipped", message=message)
    lines = (printable(f"{search.verdict}: {coverage(search)}") for search in finding.searches)
    SubElement(case, "system-out").text = "\n".join(lines)
    return case


def _account(failure: Failure) -> str:
    facts = (f"{name}: {text}" for name, text in failure.facts)
    return "\n".join(
        map(printable, filter(None, [failure.headline, *facts, failure.replay_command]))
    )
