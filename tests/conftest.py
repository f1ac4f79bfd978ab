"""The stack that a module's tests share, and its logs beside a failure."""

import sys

import pytest


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """One of each service, and a node with four devices for instant `sim` engines."""
    from tests.support.stack import start_stack

    with start_stack(tmp_path_factory.mktemp("stack")) as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and (support := sys.modules.get("tests.support.stack")):
        report.sections += [("logs of the stack", stack.logs()) for stack in support.running]
    return report
