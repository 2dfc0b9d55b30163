"""Runs one implementation in a new process."""

import pkgutil
from contextlib import closing
from typing import Any

from bench.timing import Worker


class _FunctionWorker(Worker):
    def call_function(self, function_path: str, *arguments: Any) -> Any:
        return self._pool.submit(_call_function, function_path, *arguments).result()


def run_in_process(function_path: str, *arguments: Any) -> Any:
    """Call "package.module:function", and return its result once the process has exited."""
    with closing(_FunctionWorker({})) as worker:
        return worker.call_function(function_path, *arguments)


def _call_function(function_path: str, *arguments: Any) -> Any:
    return pkgutil.resolve_name(function_path)(*arguments)
