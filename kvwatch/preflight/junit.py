"""Results as JUnit XML. A case is red exactly when it counts against the exit status."""

from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from kvwatch.core.messages import printable
from kvwatch.engines.protection import Level, Protection
from kvwatch.preflight import suite
from kvwatch.preflight.results import Result, Status

_ELEMENTS = {suite.Safety.UNSAFE: "failure", suite.Safety.CANNOT_TELL: "error"}
_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_LONGEST_TEXT = 10_000


def render(
    results: Sequence[Result], *, strict: bool, protections: Mapping[str, Protection] | None = None
) -> str:
    root = ElementTree.Element("testsuites")
    cases = ElementTree.SubElement(root, "testsuite", name="kvwatch check")
    for result in results:
        name = printable(result.subject, _LONGEST_TEXT)
        case = ElementTree.SubElement(cases, "testcase", classname=result.check, name=name)
        message = printable(f"{result.status.value}: {result.detail}", _LONGEST_TEXT)
        if result.status is Status.PASS:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            element = _ELEMENTS.get(suite.counts_against(result, strict=strict), "skipped")
            fix = printable(result.fix, _LONGEST_TEXT)
            ElementTree.SubElement(case, element, message=message).text = fix
    if protections:
        _add_protection(ElementTree.SubElement(root, "testsuite", name="protection"), protections)
    for cases in root:
        cases.set("tests", str(len(cases)))
        for attribute, element in _COUNTED.items():
            cases.set(attribute, str(len(cases.findall(f"*/{element}"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root).decode("ascii")


def _add_protection(cases: ElementTree.Element, protections: Mapping[str, Protection]) -> None:
    """Only a fault that is stopped is green. What counts against the exit status is a result."""
    for model, protection in protections.items():
        for fault, cover in protection.faults.items():
            name = printable(model, _LONGEST_TEXT)
            case = ElementTree.SubElement(cases, "testcase", classname=fault.value, name=name)
            message = printable(f"{cover.level.value}: {cover.why}", _LONGEST_TEXT)
            if cover.level is Level.STOPPED:
                ElementTree.SubElement(case, "system-out").text = message
            else:
                ElementTree.SubElement(case, "skipped", message=message)
