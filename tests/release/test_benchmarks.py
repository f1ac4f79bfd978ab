"""CI runs no benchmark, so this at least notices one that a refactor has left behind."""

import importlib
import pkgutil

import pytest

import benchmarks

pytestmark = pytest.mark.slow


def test_every_benchmark_can_be_imported():
    found = [each.name for each in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    imported = [importlib.import_module(name) for name in found]
    assert sum(hasattr(module, "main") for module in imported) > 10
