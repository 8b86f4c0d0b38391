"""What each module is called, and which root it belongs to."""

import inspect
import weakref
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

from torch import nn

from tdebug.recording.log import ModuleInfo
from tdebug.recording.patterns import matches
from tdebug.tensors import internals
from tdebug.tensors.frames import is_torch_file

_SHARDING = {"FSDPModule", "FullyShardedDataParallel"}


class ModuleTree:
    """A root module and all the modules registered under it. It keeps none of them alive."""

    def __init__(self, root: nn.Module, on_delete: Callable[["ModuleTree"], None]) -> None:
        self.parameters = list(root.parameters())
        self.name = type(root).__name__
        self.infos: list[ModuleInfo] = []
        self.members: dict[int, tuple[weakref.ref[nn.Module], ModuleInfo]] = {}
        self._replicas: dict[int, ModuleInfo] = {}
        self._matching: dict[str, set[int]] = {}
        for path, module in root.named_modules():
            self.infos.append(describe(module, path, self.name))
            self.members[id(module)] = weakref.ref(module), self.infos[-1]
            self._replicas[internals.replica_key(module)] = self.infos[-1]
        for outer, module in root.named_modules():
            for name, child in internals.children(module).items():
                path, member = f"{outer}.{name}".lstrip("."), self.members.get(id(child))
                if member is not None and member[1].path != path:
                    member[1].slots += (path,)
        self.sharded = any(not _SHARDING.isdisjoint(info.classes) for info in self.infos) or any(
            internals.local_shard(parameter) is not None for parameter in self.parameters
        )
        # Running these again would start a collective that the other ranks know nothing of.
        self.collective = self.sharded or any("SyncBatchNorm" in info.classes for info in self.infos)
        myself = weakref.ref(self)

        def deleted(_: object) -> None:
            if (tree := myself()) and tree.parameters:
                on_delete(tree)
                tree.parameters = []

        self.root = weakref.ref(root, deleted)

    @property
    def on_accelerator(self) -> bool:
        with internals.unobserved():
            return not all(parameter.is_cpu for parameter in self.parameters)

    def named_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """As the root's own method gives them, but several times faster."""
        root = self.root()
        return [] if root is None else internals.named_parameters(root)

    def handle_on(self, module: nn.Module) -> Any:
        """What to hold in place of a module, so that the program can still free its model by deleting the root."""
        return self.root if self.parameters and module is self.root() else module

    def module_behind(self, handle: Any) -> nn.Module | None:
        module: nn.Module | None = handle() if handle is self.root else handle
        return module

    def matching(self, pattern: str) -> set[int]:
        """The ids of the infos that a breakpoint's pattern names."""
        if pattern not in self._matching:
            self._matching[pattern] = {id(info) for info in self.infos if matches(pattern, info)}
        return self._matching[pattern]

    def info(self, module: nn.Module) -> ModuleInfo | None:
        member = self.members.get(id(module))
        if member is not None and member[0]() is module:
            return member[1]
        return self._replicas.get(internals.replica_key(module)) if internals.is_replica(module) else None

    def describe_unlisted(self, module: nn.Module, caller: nn.Module | None, outer: ModuleInfo | None) -> ModuleInfo:
        """Name a module that was not registered when its root was first seen."""
        prefix = outer.path + "." if outer and outer.path else ""
        for path, part in caller.named_modules() if caller is not None else ():
            if part is module:
                return describe(module, prefix + path, self.name)
        name = f"<{type(module).__name__}>"
        for attribute, held in vars(caller).items() if caller is not None else ():
            if type(held) in (list, tuple, dict):
                parts = held.items() if type(held) is dict else enumerate(held)
                name = next((f"{attribute}[{key!r}]" for key, part in parts if part is module), name)
        info = describe(module, prefix + name, self.name)
        info.registered = False
        return info


class ModuleRegistry:
    """The tree of each module that has been seen."""

    def __init__(self, on_delete: Callable[[ModuleTree], None]) -> None:
        """`on_delete` is called when the program deletes a root that has parameters."""
        self._on_delete = on_delete
        self._trees: dict[int, ModuleTree] = {}

    def trees(self) -> list[ModuleTree]:
        return list(dict.fromkeys(self._trees.values()))

    def tree_of(self, module: nn.Module, frame: FrameType | None) -> ModuleTree:
        """For a module that was called from outside any other."""
        known = self._trees.values() if internals.is_replica(module) else [self._trees.get(id(module))]
        for tree in known:
            if tree and tree.info(module) and tree.root() is not None:
                return tree
        root = module
        while frame is not None:  # A direct `model.forward(x)` fires no hook for `model`, but its frame has it.
            if frame.f_code.co_varnames[:1] == ("self",) and not is_torch_file(frame.f_code.co_filename):
                holder: Any = frame.f_locals.get("self")
                if issubclass(type(holder), nn.Module) and any(part is root for part in holder.modules()):
                    root = holder
            frame = frame.f_back
        tree = ModuleTree(root, self._on_delete)
        self._trees = {key: other for key, other in self._trees.items() if other.root() is not None}
        self._trees.update(dict.fromkeys(tree.members, tree))
        return tree


def describe(module: nn.Module, path: str, root: str) -> ModuleInfo:
    forward = module.__dict__.get("forward") or inspect.getattr_static(type(module), "forward", None)
    own = "forward" in module.__dict__
    file, line, arguments = _definition(forward, False) if own else _class_definition(forward, True)
    classes = _classes(type(module))  # type: ignore[arg-type]
    builtin = is_torch_file(file)
    return ModuleInfo(
        path=path,
        root=root,
        classes=classes,
        builtin=builtin,
        callable=forward is not nn.Module.forward,
        arguments=arguments,
        file=file,
        line=line,
        settings=_settings(module),
    )


def _settings(module: nn.Module) -> str:
    # Torch's own `extra_repr` may read a parametrized weight or bias, and so change a buffer.
    if "parametrizations" in internals.children(module):
        return ""
    try:
        return " ".join(module.extra_repr().split())[:200]
    except Exception as error:  # noqa: BLE001 - it is the user's code, and a plain run never calls it.
        return f"(extra_repr raised {type(error).__name__})"


@cache
def _classes(kind: type) -> tuple[str, ...]:
    return tuple(base.__name__ for base in kind.__mro__ if base not in (nn.Module, object)) or ("Module",)


def _definition(forward: Any, in_class: bool) -> tuple[str, int, tuple[str, ...]]:
    code = getattr(inspect.unwrap(getattr(forward, "__func__", forward)), "__code__", None)
    if code is None:
        return "", 0, ()
    names = code.co_varnames[: code.co_argcount]
    bound = not isinstance(forward, staticmethod) if in_class else names[:1] == ("self",)
    return code.co_filename, code.co_firstlineno, names[bound:]


_class_definition = cache(_definition)
