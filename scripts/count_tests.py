"""count_tests.py REPORTS [VLLM_RELEASE...]: sums up the test reports, and exits with 1 if a test failed.

They are ctest.xml, gtest/NAME.xml, pytest.xml, and vllm-RELEASE.xml for each release given.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree


class Result(NamedTuple):
    outcome: str
    suite: str


def read_cases(report: Path) -> list[ElementTree.Element]:
    """The list is empty where a crash left no report, or half of one."""
    try:
        return list(ElementTree.parse(report).iter("testcase"))
    except (FileNotFoundError, ElementTree.ParseError):
        return []


def outcome_of(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def ctest_results(reports: Path) -> Iterator[Result]:
    for program in read_cases(reports / "ctest.xml"):
        name = program.attrib["name"]
        cases = [case for case in read_cases(reports / "gtest" / f"{name}.xml") if case.get("status") == "run"]
        results = [Result(outcome_of(case), case.attrib["classname"]) for case in cases]
        yield from results
        # A script counts as one test. So does a crash, which may also come after the report is written.
        if program.get("status") != "run":
            if all(result.outcome != "failed" for result in results):
                yield Result("failed", name)
        elif not results:
            yield Result("passed", name)


def main(reports: Path, vllm_releases: list[str]) -> int:
    # A runner that reported nothing has crashed.
    results = list(ctest_results(reports)) or [Result("failed", "CTest")]
    pytest_runs = {"Python": "pytest.xml"} | {f"vLLM {release}": f"vllm-{release}.xml" for release in vllm_releases}
    for suite, name in pytest_runs.items():
        results += [Result(outcome_of(case), suite) for case in read_cases(reports / name)] or [Result("failed", suite)]
    skipped = Counter(result.suite for result in results if result.outcome == "skipped")
    for suite, count in sorted(skipped.items()):
        print(f"skipped: {suite} ({count})")
    totals = Counter(result.outcome for result in results)
    print(f"{totals['passed']} passed, {totals['failed']} failed, {totals['skipped']} skipped")
    return 1 if totals["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
