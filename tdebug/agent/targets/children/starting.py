"""Puts tdebug into the processes that this one starts, by multiprocessing or by subprocess."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from tdebug.agent.process.program import Program
from tdebug.protocol.folders import ProgramFolder
from tdebug.protocol.launch import IMPORT_TDEBUG, PACKAGE_ROOT

_PYTHON_FLAG = re.compile(r"-[uBOsbq]+|-[WX].+")
_LAUNCHER = re.compile(r"(?:^|[\s/])(torchrun|deepspeed|mpirun|mpiexec|srun|accelerate launch)(?:\s|$)")


class _Follower:
    """One for each interpreter. A forked process takes over its parent's."""

    current: "_Follower | None" = None
    parent: str
    pid: int
    on_rank: Callable[[int, int], None]

    def __init__(self, run_process: Callable[..., None]) -> None:
        self._run_process = run_process

    def install(self) -> None:
        from multiprocessing.process import BaseProcess

        from tdebug.tensors import c10d, internals

        start, popen = BaseProcess.start, subprocess.Popen.__init__

        @wraps(start)
        def start_followed(process: BaseProcess) -> None:
            own, is_rank = vars(process).get("run"), Program.current and Program.current.server.status.rank is not None
            rank = None if is_rank else internals.spawn_index(process)  # What a rank spawns only works for it.
            lent = PACKAGE_ROOT not in sys.path  # A new interpreter gets this path, and must find tdebug by it.
            sys.path += [PACKAGE_ROOT] * lent
            vars(process)["run"] = partial(self._run_process, self.parent, rank, own, lent)
            try:
                start(process)
            finally:
                del vars(process)["run"]
                vars(process).update({"run": own} if own else {})
                if lent:
                    sys.path.remove(PACKAGE_ROOT)

        @wraps(popen)
        def popen_followed(process: Any, args: Any, *more: Any, **options: Any) -> None:
            popen(process, args if more else self._command(args, options), *more, **options)
            process.args = args

        BaseProcess.start = start_followed  # type: ignore[method-assign,assignment]
        subprocess.Popen.__init__ = popen_followed  # type: ignore[method-assign,assignment]
        c10d.before_default_group(self._grouped)

    def _grouped(self, rank: int, count: int) -> None:
        if os.getpid() == self.pid:
            self.on_rank(rank, count)
        else:
            _say(f"rank {rank} is not watched, as it was made by os.fork; use torch.multiprocessing")

    def _command(self, args: Any, options: dict[str, Any]) -> Any:
        """The command to run in place of this one."""
        from tdebug.tensors.frames import is_user_file

        parts = args if isinstance(args, list | tuple) else [args]
        words = [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]
        environment = options.get("env") or os.environ
        rank = None if _rank_in(environment) == _rank_in(os.environ) else _rank_in(environment)
        plain = len(words) == len(parts) > 1 and not (options.get("shell") or options.get("executable"))
        if plain and _is_this_python(words[0], environment):
            at = next((at for at in range(1, len(words)) if not _PYTHON_FLAG.fullmatch(words[at])), 0)
            is_module, script = words[at] == "-m", os.path.join(os.fsdecode(options.get("cwd") or ""), words[at])
            is_script = at and os.path.isfile(script)
            if is_module:
                wanted = rank is not None or words[at + 1 : at + 2] in _rank_modules()
            else:
                wanted = bool(is_script) and (rank is not None or is_user_file(os.path.abspath(script)))
            if wanted:
                call = f"run_script({self.parent!r}, {rank}, {is_module})"
                code = f"{IMPORT_TDEBUG}\nfrom {self._run_process.__module__} import run_script\n{call}"
                return [*words[:at], "-c", code, *words[at + is_module :]]
        if rank is not None:
            _say(f"rank {rank} is not watched, as its command is not this Python with a script: {' '.join(words)}")
        elif (launcher := _LAUNCHER.search(" ".join(words))) and "tdebug" not in words:
            _say(f"the processes that {launcher[1]} starts are not watched; have it start tdebug run")
        return args


def follow(parent: ProgramFolder, on_rank: Callable[[int, int], None], run_process: Callable[..., None]) -> None:
    """`on_rank(rank, count)` is called before this process makes its default process group."""
    if _Follower.current is None:
        _Follower.current = _Follower(run_process)
        _Follower.current.install()
    follower = _Follower.current
    follower.parent, follower.pid, follower.on_rank = str(parent.path), os.getpid(), on_rank


def _rank_in(environment: Mapping[Any, Any]) -> int | None:
    text = str(environment.get("RANK") or environment.get("LOCAL_RANK"))
    return int(text) if text.isdecimal() else None


def _rank_modules() -> list[list[str]]:
    """What `python -m` runs if it is to make ranks: a launcher of torch's, or this program again."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return [["torch.distributed.run"], ["torch.distributed.launch"], *([[spec.name]] if spec else [])]


def _is_this_python(word: str, environment: Mapping[str, str]) -> bool:
    """A virtual environment's Python is a link to another, so its folder counts too."""
    found = shutil.which(word, path=os.pathsep.join(os.get_exec_path(environment)))
    if found is None or os.path.dirname(os.path.abspath(found)) != os.path.dirname(sys.executable):
        return False
    return os.path.samefile(found, sys.executable)


def _say(note: str) -> None:
    program = Program.current
    if program and program.pid == os.getpid() and program.supervised:
        program.server.publish(notes=[*program.server.status.notes, note])
    else:
        print(f"tdebug: {note}", file=sys.stderr, flush=True)
