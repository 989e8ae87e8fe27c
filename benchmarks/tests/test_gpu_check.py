"""The runner of `make gpu-check`."""

from benchmarks.gpu_check.__main__ import Check, run_checks


def test_all_checks_run_and_are_reported_after_one_fails(tmp_path):
    checks = {
        "failing": Check("builtins:int"),
        "skipped": Check("builtins:str", ("no_such_library",)),
        "passing": Check("builtins:repr"),
    }
    report_path = tmp_path / "report.md"

    assert not run_checks(checks, "cpu", report_path)

    report = report_path.read_text()
    assert "TypeError" in report
    assert "failing: FAILED" in report
    assert "NOT RUN: no_such_library" in report
    assert "device(type='cpu')" in report
    assert "passing: passed" in report
