"""Shares the test suite's `samples` fixture and Hypothesis profile with the benchmarks' tests."""

from tests.conftest import samples

__all__ = ["samples"]
