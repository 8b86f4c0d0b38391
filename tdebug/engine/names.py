"""What each module is called, and which root it belongs to."""

import inspect
import weakref
from functools import cache
from types import FrameType
from typing import Any

from torch import nn

from tdebug.engine.stepping import matches
from tdebug.recording.log import ModuleInfo
from tdebug.tensors import internals
from tdebug.tensors.frames import is_torch_file


class Family:
    """A root module and all the modules registered under it."""

    def __init__(self, root: nn.Module) -> None:
        parameters = self.parameters = list(root.parameters())
        self.root = weakref.ref(root, lambda _: parameters.clear())  # A deleted model must free its memory.
        self.name = type(root).__name__
        self.infos: list[ModuleInfo] = []
        self.members: dict[int, tuple[weakref.ref[nn.Module], ModuleInfo]] = {}
        self._matching: dict[str, set[int]] = {}
        for path, module in root.named_modules():
            self.infos.append(describe(module, path, self.name))
            self.members[id(module)] = weakref.ref(module), self.infos[-1]
        # Running these again would start a collective that the other ranks know nothing of.
        self.collective = any(
            name in ("FSDPModule", "FullyShardedDataParallel", "SyncBatchNorm")
            for info in self.infos
            for name in info.classes
        ) or any(internals.local_shard(parameter) is not None for parameter in parameters)

    def matching(self, pattern: str) -> set[int]:
        """The ids of the modules that a breakpoint's pattern names."""
        if pattern not in self._matching:
            self._matching[pattern] = {key for key, (_, info) in self.members.items() if matches(pattern, info)}
        return self._matching[pattern]

    def info(self, module: nn.Module) -> ModuleInfo | None:
        member = self.members.get(id(module))
        return member[1] if member and member[0]() is module else None


class Names:
    """Holds no module alive."""

    def __init__(self) -> None:
        self._families: dict[int, Family] = {}

    def adopt(self, root: nn.Module) -> Family:
        family = Family(root)
        self._families = {key: known for key, known in self._families.items() if known.root() is not None}
        self._families.update(dict.fromkeys(family.members, family))
        return family

    def family(self, module: nn.Module, frame: FrameType | None) -> Family:
        """The family of a module that was called from outside any other."""
        family = self._families.get(id(module))
        if family and family.info(module) and family.root() is not None:
            return family
        owner = module
        while frame is not None:  # A direct `model.forward(x)` fires no hook for `model`, but its frame has it.
            if frame.f_code.co_varnames[:1] == ("self",) and not is_torch_file(frame.f_code.co_filename):
                holder = frame.f_locals.get("self")
                if isinstance(holder, nn.Module) and any(part is owner for part in holder.modules()):
                    owner = holder
            frame = frame.f_back
        return self.adopt(owner)

    def stranger(self, module: nn.Module, caller: nn.Module, outer: ModuleInfo) -> ModuleInfo:
        """Name a module that was not registered when its root was first seen."""
        prefix = outer.path + "." if outer.path else ""
        for path, part in caller.named_modules():
            if part is module:
                return describe(module, prefix + path, outer.root)
        name = f"<{type(module).__name__}>"
        for attribute, held in vars(caller).items():
            if isinstance(held, list | tuple | dict):
                keys = held.keys() if isinstance(held, dict) else range(len(held))
                name = next((f"{attribute}[{key!r}]" for key in keys if held[key] is module), name)
        info = describe(module, prefix + name, outer.root)
        info.registered = False
        return info


def describe(module: nn.Module, path: str, root: str) -> ModuleInfo:
    forward = module.__dict__.get("forward") or inspect.getattr_static(type(module), "forward", None)
    own = "forward" in module.__dict__
    file, line, arguments = _definition(forward, False) if own else _class_definition(forward, True)
    classes = _classes(type(module))  # type: ignore[arg-type]
    builtin = is_torch_file(file)
    return ModuleInfo(
        path=path, root=root, classes=classes, builtin=builtin, callable=forward is not nn.Module.forward,
        arguments=arguments, file=file, line=line, settings=_settings(module),
    )  # fmt: skip


def _settings(module: nn.Module) -> str:
    # Torch's own `extra_repr` may read a parametrized weight or bias, and so change a buffer.
    if "parametrizations" in module._modules:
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
