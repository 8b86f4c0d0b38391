"""Runs a script as `python` would."""

import builtins
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_our_main = sys.modules["__main__"]  # Kept alive after the script's takes its place.


class _AfterTorch:
    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_debug(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            loader.exec_module = execute_then_debug
        return spec


def after_importing_torch(callback: Callable[[], None]) -> None:
    if "torch" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _AfterTorch(callback))


def run(argv: list[str], is_module: bool) -> tuple[int, SystemExit | None]:
    """Returns the exit status, and what asked for it. An exception of the script's is raised."""
    try:
        execute(argv, is_module)
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0, exit
        print(exit.code, file=sys.stderr)
        return 1, exit
    except KeyboardInterrupt as interrupt:
        print_traceback(interrupt)
        return 130, None
    return 0, None


def print_traceback(error: BaseException) -> None:
    """Without the frames of tdebug's that ran the script."""
    steps = error.__traceback__
    while steps is not None and steps.tb_frame.f_globals.get("__name__", "").startswith("tdebug."):
        steps = steps.tb_next
    sys.excepthook(type(error), error.with_traceback(steps), steps)


def execute(argv: list[str], is_module: bool) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")  # It stays, as spawn and pickling at exit look it up.
    vars(main).update(__builtins__=builtins, **{"__annotations__": {}} if sys.version_info < (3, 14) else {})
    sys.argv = list(argv)
    name = argv[0]
    if is_module or not os.path.isfile(name) or name.endswith((".zip", ".pyz")):
        sys.path.insert(0, os.getcwd() if is_module else os.path.abspath(name))
        runpy._run_module_as_main(name if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    file = os.path.abspath(name)
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    exec(code, vars(main))
