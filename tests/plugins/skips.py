"""With `--strict-skips`, a skip fails unless its reason is expected, so that a check cannot drop out of CI unseen."""

import pytest

EXPECTED_REASONS = {
    "there is no GPU",
    "there are too few GPUs",
}


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip whose reason is not expected")
    parser.addoption("--expect-skip", action="append", default=[], metavar="REASON", help="one more expected reason")


def _fail_if_unexpected(report, config):
    if not config.getoption("--strict-skips") or not report.skipped or hasattr(report, "wasxfail"):
        return
    _, _, message = report.longrepr
    reason = message.removeprefix("Skipped: ")
    if reason not in EXPECTED_REASONS and reason not in config.getoption("--expect-skip"):
        report.outcome = "failed"
        report.longrepr = f"unexpected skip: {reason} (the expected reasons are in tests/plugins/skips.py)"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    _fail_if_unexpected(report, item.config)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    report = yield
    _fail_if_unexpected(report, collector.config)
    return report
