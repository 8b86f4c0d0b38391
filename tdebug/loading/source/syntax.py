"""What a piece of source reads, binds and calls, found without running it."""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
LOOPS = (ast.For, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, in source order, but not into functions and classes."""
    yield node
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def calls(*nodes: ast.AST) -> list[ast.Call]:
    return [inner for node in nodes for inner in walk_scope(node) if isinstance(inner, ast.Call)]


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def root_name(node: ast.AST) -> str:
    """`a` of `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def binds(node: ast.AST) -> set[str]:
    """The names that a statement gives a value in its own scope."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, IMPORTS):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names} - {"*"}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)) or (isinstance(node, ast.AnnAssign) and node.value is None):
        return set()
    return set().union(*map(binds, ast.iter_child_nodes(node)))


def reads(node: ast.AST, *, deferred: bool = True) -> set[str]:
    """The names that code takes from outside itself. `deferred` includes the bodies of its functions."""

    def of(nodes: Iterable[ast.AST]) -> set[str]:
        return set().union(*(reads(child, deferred=deferred) for child in nodes))

    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if isinstance(node, (*FUNCTIONS, ast.Lambda)):
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        header = of(child for child in ast.iter_child_nodes(node) if child not in body)
        if not deferred:
            return header
        parameters = {inner.arg for inner in ast.walk(node.args) if isinstance(inner, ast.arg)}
        return header | (of(body) - (parameters.union(*map(binds, body)) - declared_global(node)))
    found = of(ast.iter_child_nodes(node))
    if isinstance(node, _COMPREHENSIONS):
        return found.difference(*(binds(clause.target) for clause in node.generators))
    if isinstance(node, ast.For):
        return found.difference(*(binds(loop.target) for loop in walk_scope(node) if isinstance(loop, ast.For)))
    return found | binds(node.target) if isinstance(node, ast.AugAssign) else found


def declared_global(function: ast.AST) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}


def assigned_name(node: ast.AST) -> tuple[str, ast.expr] | None:
    """The two sides of `name = value`."""
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
        return node.targets[0].id, node.value
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value:
        return node.target.id, node.value
    return None


def is_main_block(node: ast.AST) -> bool:
    spellings = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test) in spellings


def reach(nodes: Iterable[ast.AST], definitions: dict[str, ast.stmt]) -> set[str]:
    """The globals that running the nodes, and calling what they build, may read.

    A method counts only if it is special, is `forward`, or is mentioned by code that counts:
    a model's `train_dataloader` must not pull the data set in.
    """
    names: set[str] = set()
    attributes = {"forward"}
    pending, methods = list(nodes), list[ast.FunctionDef | ast.AsyncFunctionDef]()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ClassDef):
            methods += [member for member in node.body if isinstance(member, FUNCTIONS)]
            found = reads(node, deferred=False)
        else:
            found = reads(node)
            attributes |= {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}
        pending += [definitions[name] for name in found - names if name in definitions]
        names |= found
        pending += [method for method in methods if method.name in attributes or method.name.startswith("__")]
        methods = [method for method in methods if method not in pending]
    return names
