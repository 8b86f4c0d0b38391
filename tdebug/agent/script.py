"""Runs a script as `python` would, and starts debugging when the script itself imports torch.

Importing torch any sooner would change the threads, and so the bits, of a script that sets OMP_NUM_THREADS first.
"""

import atexit
import builtins
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from tdebug.agent.program import Program, Unwind
from tdebug.protocol.launch import ScriptOptions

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


def run_script(program: Program) -> None:
    script = program.launch.script
    assert script is not None
    status = [0]
    atexit.register(lambda: program.finish(status[0]))  # Registered first, so it runs after the script's own.

    def debug() -> None:
        if os.getpid() == program.pid:
            from tdebug.agent.training import begin

            begin(program)

    if "torch" in sys.modules:
        debug()
    else:
        sys.meta_path.insert(0, _AfterTorch(debug))
    if not program.supervised:
        print(f"tdebug: to debug this run, use: tdebug attach {program.place.id}", file=sys.stderr, flush=True)
    path, folder = list(sys.path), os.getcwd()
    while True:
        program.server.publish(state="running", activity=f"running {script.argv[0]}")
        try:
            status[0] = _attempt(program, script)
        except Unwind:
            from tdebug.loading import forget_user_modules

            forget_user_modules()
            sys.path[:] = path
            os.chdir(folder)
            debug()
        else:
            if program.session is not None and os.getpid() == program.pid:
                program.server.publish(step=program.session.engine.step)
            sys.exit(status[0])


def _attempt(program: Program, script: ScriptOptions) -> int:
    try:
        _execute(script)
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        traceback.print_exc()
        return 130
    except Exception as error:  # noqa: BLE001 - the script's own, which is shown and opens a post-mortem.
        if program.session is None or os.getpid() != program.pid:
            steps = error.__traceback__
            while steps is not None and steps.tb_frame.f_globals is globals():
                steps = steps.tb_next
            sys.excepthook(type(error), error.with_traceback(steps), steps)
        else:
            from tdebug.agent.training import post_mortem

            post_mortem(program.session, error)
        return 1
    return 0


def _execute(script: ScriptOptions) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")  # It stays, as spawn and pickling at exit look it up.
    vars(main).update(__builtins__=builtins, **{"__annotations__": {}} if sys.version_info < (3, 14) else {})
    sys.argv = list(script.argv)
    name = script.argv[0]
    if script.module or not os.path.isfile(name) or name.endswith((".zip", ".pyz")):
        sys.path.insert(0, os.getcwd() if script.module else os.path.abspath(name))
        runpy._run_module_as_main(name if script.module else "__main__", script.module)  # type: ignore[attr-defined]
        return
    file = os.path.abspath(name)
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with open(file, "rb") as source:
        code = compile(source.read(), file, "exec", dont_inherit=True)
    exec(code, vars(main))
