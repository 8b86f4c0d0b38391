"""The private names of torch.distributed, as `internals.py` has torch's others. Any thread may call these."""

import inspect
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tdebug.tensors import internals
from tdebug.tensors.frames import is_tdebug_file, is_torch_file

LONG_TIMEOUT = timedelta(days=7)  # Every group is given this one, as torch cannot leave out the time of a pause.
_distributed: Any = torch.distributed
_c10d: Any = getattr(_distributed, "distributed_c10d", None)
TCPStore: Any = getattr(_distributed, "TCPStore", None)
_native: Any = getattr(torch._C, "_distributed_c10d", None)


class _Groups:
    timeouts: dict[str, float] = {}
    defaults_made = 0
    on_made: Callable[[], None] | None = None
    on_default: Callable[[int, int], None] | None = None
    wait: Any = None  # Torch's own.
    waits_begun = Counter[int]()  # By thread.


def before_default_group(callback: Callable[[int, int], None]) -> None:
    """Call it with this process's rank and the number of ranks, whenever `init_process_group` has learnt them."""
    _install()
    _Groups.on_default = callback


def follow_groups(on_made: Callable[[], None]) -> None:
    """Note and lengthen the timeout of every process group that this process makes from now on."""
    _install()
    _Groups.on_made = on_made


@cache
def _install() -> None:
    if _c10d is None:
        return
    for name in ("_new_process_group_helper", "split_group"):
        original = getattr(_c10d, name)
        patient = _patient(original)
        for module in (_c10d, _distributed, _distributed.device_mesh):
            if vars(module).get(name) is original:
                setattr(module, name, patient)
    _Groups.wait, _distributed.Work.wait = _distributed.Work.wait, wait
    os.register_at_fork(after_in_child=lambda: setattr(_Groups, "on_made", None))


def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `Work.wait`, which would leave no frame on the stack."""
    if not torch.compiler.is_compiling():
        _Groups.waits_begun[threading.get_ident()] += 1
    return _Groups.wait(work, *args, **kwargs)


def waits_begun(thread: int) -> int:
    """It tells many short waits on one line from one long one."""
    return _Groups.waits_begun[thread]


internals.never_compile(wait)


def _patient(make: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        is_default = not _distributed.is_initialized()
        if is_default and _Groups.on_default and given.get("group_rank", -1) >= 0:  # MPI gives the rank only later.
            _Groups.on_default(given["group_rank"], given["group_size"])
        if _Groups.on_made is None:
            return make(*args, **kwargs)
        seconds = (given.get("timeout") or _distributed.constants.default_pg_timeout).total_seconds()
        if is_default:
            _Groups.timeouts, _Groups.defaults_made = {}, _Groups.defaults_made + 1
        _Groups.timeouts = _Groups.timeouts | {given.get("group_name", ""): seconds}
        _Groups.on_made()
        made = make(**given | {"timeout": LONG_TIMEOUT})
        if isinstance(made, _distributed.ProcessGroup):  # A split group is named as it is made.
            _Groups.timeouts = _Groups.timeouts | {made.group_name: seconds}
        return made

    return make_group


def script_timeouts() -> dict[str, float]:
    return _Groups.timeouts


def default_groups_made() -> int:
    return _Groups.defaults_made


def default_store() -> Any:
    """Without its prefixes. None if there is no default group."""
    store = _c10d._world.pg_map.get(_c10d._world.default_pg, (None, None))[1]
    while isinstance(store, _distributed.PrefixStore):
        store = store.underlying_store
    return store


def rank() -> int | None:
    group = _c10d._world.default_pg
    return None if group is None else int(group.rank())


def collective_count() -> int:
    """How many this rank has begun in the default group, if its backend counts them."""
    with suppress(RuntimeError):
        return 0 if (group := _c10d._world.default_pg) is None else int(group._get_sequence_number_for_group())
    return 0


class Unfinished(NamedTuple):
    name: str
    group: str  # As in `group_progress`.
    timeout: float  # The script's own.
    lines: list[tuple[str, int]]  # The stack that began it, the innermost first.


def _flight_records(entries: bool) -> list[tuple[str, dict[str, Any]]]:
    names = [name for name in ("_dump_nccl_trace", "_dump_fr_trace") if hasattr(_native, name)]
    return [(name, pickle.loads(getattr(_native, name)(entries, entries, False))) for name in names]


def group_progress() -> dict[str, tuple[int, int]]:
    """The latest collective that each group has begun, and completed. Empty if torch's flight recorder is off."""
    return {
        f"{name}/{group}": (status["last_enqueued_collective"], status["last_completed_collective"])
        for name, record in _flight_records(entries=False)
        for group, status in record.get("pg_status", {}).items()
    }


def unfinished_collectives() -> list[Unfinished]:
    """It reads the whole of the flight recorder, which is slow. One whose timeout torch itself keeps is left out."""
    return [
        Unfinished(
            entry["profiling_name"].rpartition(":")[2],
            f"{name}/{entry['pg_id']}",
            timeout,
            [(frame["filename"], frame["line"]) for frame in entry.get("frames", ())],
        )
        for name, record in _flight_records(entries=True)
        for entry in record.get("entries", ())
        if not (entry["retired"] or entry["state"] == "completed")
        and entry["timeout_ms"] >= LONG_TIMEOUT.total_seconds() * 1000
        and (timeout := _Groups.timeouts.get(entry["process_group"][0]))
    ]


def calls_under_way(innermost: FrameType) -> list[FrameType]:
    """If a thread is in a function of torch.distributed: the frames of those, from the innermost out."""
    frames: list[FrameType] = []
    frame: FrameType | None = innermost
    while frame is not None and (is_torch_file(file := frame.f_code.co_filename) or is_tdebug_file(file)):
        if file == _c10d.__file__ or frame.f_code is wait.__code__:
            frames.append(frame)
        frame = frame.f_back if frames else None
    return frames


def timeout_of(calls: list[FrameType]) -> float:
    """The longest of the script's, if their group cannot be told."""
    for given in (frame.f_locals for frame in calls):
        if isinstance(timeout := given.get("timeout"), timedelta) and timedelta(0) < timeout < LONG_TIMEOUT:
            return timeout.total_seconds()
        if "group" in given and isinstance(group := given["group"] or _c10d._world.default_pg, _c10d.ProcessGroup):
            return _Groups.timeouts.get(group.group_name, LONG_TIMEOUT.total_seconds())
    return max(_Groups.timeouts.values(), default=LONG_TIMEOUT.total_seconds())


def replicated_parameters(wrapper: DistributedDataParallel) -> list[Tensor]:
    return list(wrapper._module_parameters)


def was_called(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._lazy_init_ran)


def takes_uneven_inputs(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._join_config.enable)


def may_not_average(wrapper: DistributedDataParallel) -> bool:
    """Whether its latest call was under `no_sync`, or a hook has taken over its all-reduce."""
    return not wrapper.require_forward_param_sync or bool(wrapper._comm_hooks)
