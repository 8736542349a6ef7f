"""`pytest --warpsmith` runs a test suite on the virtual GPU, and fails each test that has a finding.

pytest loads this for every suite, so it imports nothing of ours until it is asked to.
"""

import warnings
from collections.abc import Generator
from typing import Any

import pytest


class AdvisoryWarning(UserWarning):
    """A kernel breaks the letter of the memory model in a way that the hardware is known to tolerate."""


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("warpsmith")
    group.addoption("--warpsmith", action="store_true", help="run CUDA kernels in the emulator, and check them")
    group.addoption("--warpsmith-gpu", default="gb300", metavar="NAME", help="the GPU to emulate (default: gb300)")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may ask for the GPU as it is imported."""
    options = early_config.known_args_namespace
    if options.warpsmith:
        early_config.pluginmanager.register(_Checker(options.warpsmith_gpu))


class _Checker:
    def __init__(self, gpu: str) -> None:
        from warpsmith.errors import InputError
        from warpsmith.hardware import gpu_named

        try:
            model = gpu_named(gpu)
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        from warpsmith.emulator.check.gpu import Options
        from warpsmith.emulator.check.session import Session

        self._findings: list[Any] = []
        self._session = Session(model, Options(), self._findings.append, lambda: None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        return (yield from self._checked())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        return (yield from self._checked())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        return (yield from self._checked())

    def _checked(self) -> Generator[None, None, None]:
        """A finding comes before the test's own failure, which it probably explains."""
        from warpsmith.emulator.findings import distinct, verdict_of

        try:
            return (yield)
        finally:
            self._session.finish()
            findings, self._findings[:] = distinct(self._findings), []
            if (verdict := verdict_of(findings)) != "clean":
                pytest.fail("\n".join([f"warpsmith: {verdict}", *map(str, findings)]), pytrace=False)
            for finding in findings:
                with warnings.catch_warnings():
                    warnings.simplefilter("always", AdvisoryWarning)  # even in a suite whose warnings are errors
                    warnings.warn(str(finding), AdvisoryWarning, stacklevel=1)
