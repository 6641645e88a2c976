import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "count_tests.py"


def case(name="case", status="run", child=None):
    return f'<testcase name="{name}" classname="Suite" status="{status}">{f"<{child}/>" if child else ""}</testcase>'


def report(*cases):
    return f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"


def count(folder, reports, *releases):
    (folder / "gtest").mkdir()
    for name, text in reports.items():
        (folder / f"{name}.xml").write_text(text)
    run = subprocess.run([sys.executable, SCRIPT, folder, *releases], capture_output=True, text=True, check=False)
    return run.returncode, run.stdout.splitlines()


def test_the_tests_inside_each_program_are_counted(tmp_path):
    reports = {
        "ctest": report(case("unit"), case("script")),
        "gtest/unit": report(case(), case(), case(child="skipped"), case("DISABLED_case", "notrun")),
        "gtest/not_in_this_run": report(case()),
        "pytest": report(case(), case(child="skipped"), case(child="skipped")),
    }
    assert count(tmp_path, reports) == (
        0,
        ["skipped: Python (2)", "skipped: Suite (1)", "4 passed, 0 failed, 3 skipped"],
    )


@pytest.mark.parametrize(
    ("status", "inside", "summary"),
    [
        ("fail", report(case(child="failure"), case(child="failure")), "1 passed, 2 failed"),
        ("fail", report(case()), "2 passed, 1 failed"),
        ("fail", "<testsuites><testsu", "1 passed, 1 failed"),
        ("fail", None, "1 passed, 1 failed"),
        ("notrun", None, "1 passed, 1 failed"),
    ],
    ids=["failures", "crash-at-exit", "crash-while-reporting", "crash", "missing-program"],
)
def test_a_program_that_fails_is_never_lost(tmp_path, status, inside, summary):
    reports = {"ctest": report(case("unit", status)), "pytest": report(case())}
    if inside:
        reports["gtest/unit"] = inside
    assert count(tmp_path, reports) == (1, [f"{summary}, 0 skipped"])


def test_a_runner_that_reports_nothing_has_failed(tmp_path):
    assert count(tmp_path, {}) == (1, ["0 passed, 2 failed, 0 skipped"])


def test_an_error_in_a_fixture_is_a_failure(tmp_path):
    reports = {"ctest": report(case("script")), "pytest": report(case(child="error"))}
    assert count(tmp_path, reports) == (1, ["1 passed, 1 failed, 0 skipped"])


def test_each_release_of_vllm_must_report(tmp_path):
    reports = {"ctest": report(case("script")), "pytest": report(case())}
    reports["vllm-1.0"] = report(case(), case(child="skipped"))
    assert count(tmp_path, reports, "1.0", "2.0") == (1, ["skipped: vLLM 1.0 (1)", "3 passed, 1 failed, 1 skipped"])
