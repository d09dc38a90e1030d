"""Runs the tests section by section, and in each those of different hosts side by side."""

import importlib
import time
import unittest
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from guests import HERE


class PromptResult(unittest.TestResult):
    """Shows each outcome at once, since a whole run takes long under emulation."""

    began = time.monotonic()

    def startTest(self, test):
        self.began = time.monotonic()
        super().startTest(test)

    def show(self, outcome, test, details=""):
        seconds = time.monotonic() - self.began
        print(f"{outcome} {seconds:3.0f} s {test.id()}\n{details}", end="", flush=True)

    def addSuccess(self, test):
        self.show("ok", test)

    def addError(self, test, error):
        super().addError(test, error)
        self.show("FAILED", test, self.errors[-1][1])

    addFailure = addError


def run_in_turn(tests):
    return unittest.TestSuite(tests).run(PromptResult())


def run_section(module, loader):
    """A test with a `node` uses no other host, and so runs beside the tests of other nodes."""
    by_node = defaultdict(list)
    for suite in loader.loadTestsFromModule(module):
        for test in suite:
            by_node[getattr(test, "node", None)].append(test)
    if by_node and hasattr(module, "prepare"):
        module.prepare()
    on_several = by_node.pop(None, [])
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_in_turn, by_node.values()))
    return [*results, run_in_turn(on_several)]


def run(names):
    """Runs the tests whose ids hold any of the names, or all, and returns the exit status."""
    loader, began, results = unittest.TestLoader(), time.monotonic(), []
    loader.testNamePatterns = [f"*{name}*" for name in names] or None
    for path in sorted(HERE.glob("test_*.py")):
        results += run_section(importlib.import_module(path.stem), loader)
    count = sum(result.testsRun for result in results)
    failed = [test.id() for result in results for test, _ in result.errors]
    print(*(f"failed: {name}\n" for name in failed), sep="", end="")
    print(f"Ran {count} tests in {time.monotonic() - began:.0f} s, with {len(failed)} failures")
    return 0 if count > 0 and not failed else 1
