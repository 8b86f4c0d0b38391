"""Works out which model a file is about, and where the file builds it."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from tdebug.loading.source import syntax
from tdebug.loading.source.model_file import CodeBlock, ModelFile
from tdebug.loading.source.placeholders import Placeholder
from tdebug.loading.source.slicing import Statement


@dataclass
class ConstructorCall:
    """A place where the file calls a model's class or factory."""

    block: CodeBlock
    statement: Statement
    call: ast.Call
    builder: Callable[..., Any]
    variable: str | None  # the name that the model is given there
    source: str  # of the call as it is written, since -a rewrites `call`


def resolve(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """The object that a dotted name stands for, or None."""
    if isinstance(node, ast.Attribute):
        owner = resolve(node.value, namespace)
        return getattr(owner, node.attr, None) if inspect.ismodule(owner) or inspect.isclass(owner) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def is_model_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module)


def is_builder(value: Any, depth: int = 3) -> bool:
    """Whether calling it gives a module: a class, or a function that is seen to return one."""
    if is_model_class(value) or (inspect.ismethod(value) and is_model_class(value.__self__)):
        return True
    if not inspect.isfunction(value) or depth == 0:
        return False
    function = inspect.unwrap(value)
    namespace = getattr(function, "__globals__", {})
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):  # no source, or a lambda in the middle of a statement
        return False
    if not isinstance(node, ast.FunctionDef):
        return False
    if node.returns and is_model_class(resolve(node.returns, namespace)):
        return True
    body = [inner for statement in node.body for inner in syntax.walk_scope(statement)]
    assigned = filter(None, map(syntax.assigned_name, body))
    models = {name for name, made in assigned if building_call(made, namespace, depth - 1)}
    returned = [inner.value for inner in body if isinstance(inner, ast.Return) and inner.value]
    return any(syntax.last_name(_unchained(r)) in models or building_call(r, namespace, depth - 1) for r in returned)


def building_call(node: ast.expr, namespace: dict[str, Any], depth: int = 3) -> ast.Call | None:
    """`Net(3)` of `Net(3).to(device)`."""
    node = _unchained(node)
    return node if isinstance(node, ast.Call) and is_builder(resolve(node.func, namespace), depth) else None


def _unchained(node: ast.expr) -> ast.expr:
    """Without the calls that hand a module back, or wrap it."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        method = node.func
        if method.attr in ("compile", "script", "DataParallel", "DistributedDataParallel") and node.args:
            node = node.args[0]
        elif hasattr(nn.Module, method.attr):
            node = method.value
        else:
            break
    return node


class ModelDiscovery:
    """The models of a file whose declarations have run."""

    def __init__(self, model_file: ModelFile) -> None:
        self._model_file = model_file
        self._definitions = model_file.slicer.definitions
        self.blocks = model_file.blocks()
        self.sites = [site for block in self.blocks for site in self._sites_in(block)]

    def candidates(self) -> list[str]:
        """The names that the file's main model could have. One name means that it is clear."""
        model_file, instances = self._model_file, self._instances()
        value = model_file.namespace.get("model", ...)
        is_defined = value is not ... or self.variable_block("model") is model_file.top
        # `model = None` waits for main() to fill it, and `import model` is something else.
        may_be_it = is_defined and value is not None and not inspect.ismodule(value)
        if "model" in instances or (may_be_it and (model_file.has_example or not instances)):
            return ["model"]
        return self._without_twins(instances) or self._root_classes() or self._factories() or self._functions()

    def variable_block(self, name: str) -> CodeBlock | None:
        """The first block that assigns to the name."""
        for block in self.blocks:
            nodes = [
                statement.node
                for statement in block.own
                if not isinstance(statement.node, syntax.DEFINITIONS + syntax.IMPORTS)
            ]
            if any(name in syntax.binds(node) for node in nodes):
                return block
        return None

    def twins_of(self, name: str) -> list[str]:
        """The other variables that hold a model from the same call, such as a target network."""
        sites = {
            site.variable: site for site in self.sites if site.variable and site.block is self.variable_block(name)
        }
        return [other for other in sites if other != name and name in sites and _are_twins(sites[name], sites[other])]

    def _without_twins(self, names: list[str]) -> list[str]:
        return [name for index, name in enumerate(names) if not set(self.twins_of(name)) & set(names[:index])]

    def _sites_in(self, block: CodeBlock) -> list[ConstructorCall]:
        namespace, sites = self._model_file.namespace, []
        for statement in block.own:
            name, value = syntax.assigned_name(statement.node) or (None, None)
            for call in syntax.calls(statement.node):
                if is_builder(builder := resolve(call.func, namespace)) and _unchained(call) is call:
                    variable = name if value and _unchained(value) is call else None
                    sites.append(ConstructorCall(block, statement, call, builder, variable, ast.unparse(call)))
        return sites

    def _instances(self) -> list[str]:
        """Modules at the top level, other than losses and parts of other modules."""
        named = {s.variable: s for s in self.sites if s.block is self._model_file.top and s.variable}
        sites = {name: site for name, site in named.items() if not _is_loss_or_transform(site.builder)}
        used = set[str]().union(*(syntax.reach([s.call], self._definitions) - {name} for name, s in sites.items()))
        if classes := self._classes():
            # A single nn.Linear beside the file's own classes is not the model, nor is a test of one of their parts.
            parts = set(classes) - set(self._roots(classes))
            used |= {name for name, site in sites.items() if _is_layer(site.builder)}
            used |= {n for n, s in sites.items() if syntax.last_name(s.call.func) in parts and self._in_main_block(s)}
        return [name for name in sites if name not in used or name == "model"]

    def _in_main_block(self, site: ConstructorCall) -> bool:
        return site.statement.top not in self._model_file.imported

    def _classes(self) -> list[str]:
        def is_model(name: str) -> bool:
            value, node = self._model_file.namespace.get(name), self._definitions[name]
            if value is None or isinstance(value, Placeholder):  # it failed to be defined, which will be explained
                return isinstance(node, ast.ClassDef) and any(getattr(m, "name", "") == "forward" for m in node.body)
            return is_model_class(value)

        return list(filter(is_model, self._definitions))

    def _roots(self, classes: list[str]) -> list[str]:
        used = set[str]().union(*(self._used_by(name) - {name} for name in classes))
        for site in self.sites:  # the block in `ResNet(Bottleneck, ...)`
            if syntax.last_name(site.call.func) in classes:
                used = used.union(*map(syntax.reads, [*site.call.args, *site.call.keywords]))
        return [name for name in classes if name not in used] or classes

    def _used_by(self, name: str) -> set[str]:
        node = self._definitions[name]
        return syntax.reach([node, *ast.iter_child_nodes(node)], self._definitions)

    def _root_classes(self) -> list[str]:
        namespace = self._model_file.namespace
        roots = self._roots(self._classes())
        roots = [name for name in roots if not _is_loss_or_transform(namespace.get(name))] or roots
        calls = [site.call for site in self.sites]
        return [name for name in roots if any(syntax.last_name(call.func) == name for call in calls)] or roots

    def _factories(self) -> list[str]:
        names = [name for name in self._definitions if is_builder(self._model_file.namespace.get(name))]
        return self._outermost(names) or self._without_twins(self._local_instances())

    def _local_instances(self) -> list[str]:
        return list(
            dict.fromkeys(s.variable for s in self.sites if s.variable and not _is_loss_or_transform(s.builder))
        )

    def _functions(self) -> list[str]:
        nodes = [node for node in self._definitions.values() if isinstance(node, ast.FunctionDef)]
        return self._outermost([n.name for n in nodes if n.args.args and n.name != "main" and _returns_something(n)])

    def _outermost(self, names: list[str]) -> list[str]:
        used = set[str]().union(*(self._used_by(name) - {name} for name in names))
        return [name for name in names if name not in used]


def _are_twins(first: ConstructorCall, second: ConstructorCall) -> bool:
    """The same call, with nothing that it reads assigned to or changed in between."""
    if first.source != second.source:
        return False
    statements = first.block.own
    start, end = sorted(statements.index(site.statement) for site in (first, second))
    nodes = [node for statement in statements[start:end] for node in ast.walk(statement.node)]
    changed = {syntax.root_name(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}
    changed |= {syntax.root_name(node.value) for node in nodes if isinstance(node, ast.Expr)}
    return not changed & syntax.reads(first.call)


def _returns_something(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))


def _is_layer(builder: object) -> bool:
    return getattr(builder, "__module__", "").startswith("torch.nn.") and builder is not nn.Sequential


def _is_loss_or_transform(builder: object) -> bool:
    name, home = getattr(builder, "__name__", ""), getattr(builder, "__module__", "")
    return name.endswith(("Loss", "Criterion")) or any(word in home for word in ("transforms", "torchmetrics"))
