"""Chooses the statements of a script that a model needs. Nothing here runs the user's code."""

import ast
import copy
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from tdebug.loading.source import syntax
from tdebug.loading.source.syntax import DEFINITIONS, FUNCTIONS, IMPORTS, LOOPS, calls, last_name, root_name

_GLOBAL_SETUP = re.compile(r"seed|^set_default_|^set_float32|^use_deterministic|^register", re.IGNORECASE)
_CHANGES_ITS_ARGUMENT = re.compile(r"init|load|restore|freeze|patch|replace|prune|_norm$|^setattr$|[^_]_$")
_ONLY_USES = re.compile(r"fit|predict|generate|sample|save|export|evaluate|test|forward|run|download|show|plot|print")
_TRAINS = re.compile(r"(.*\.)?(backward|fit)|.*(opt|scaler).*\.step|.*trainer.*\.train|train(_model|_loop)?", re.I)


@dataclass(frozen=True)
class Statement:
    """A statement that runs or is skipped as a whole, with the `if` and `with` headers around it."""

    node: ast.stmt
    top: ast.stmt  # the outermost statement that holds it
    guards: tuple[ast.AST, ...] = ()


def statements_of(nodes: Iterable[ast.stmt]) -> list[Statement]:
    def inside(node: ast.stmt, top: ast.stmt, guards: tuple[ast.AST, ...]) -> Iterator[Statement]:
        if isinstance(node, ast.If):
            children, guards = node.body + node.orelse, (*guards, node.test)
        elif isinstance(node, ast.With):
            children, guards = node.body, (*guards, *node.items)
        elif isinstance(node, ast.Try) and any(isinstance(inner, LOOPS) for inner in syntax.walk_scope(node)):
            children = node.body  # the `except KeyboardInterrupt` around a training loop
        else:
            yield Statement(node, top, guards)
            return
        for child in children:
            yield from inside(child, top, guards)

    return [inner for node in nodes for inner in inside(node, node, ())]


def pruned(statement: ast.stmt, kept: Collection[ast.stmt]) -> ast.stmt:
    """A copy of the statement with only the kept statements in it."""
    if statement in kept:
        return statement
    if not isinstance(statement, ast.If | ast.With | ast.Try) or not any(node in kept for node in ast.walk(statement)):
        return ast.copy_location(ast.Pass(), statement)
    shell = copy.copy(statement)
    for block in ("body", "orelse", "finalbody"):
        if hasattr(shell, block):
            setattr(shell, block, [pruned(child, kept) for child in getattr(shell, block)])
    return shell


class Slicer:
    def __init__(self, tree: ast.Module) -> None:
        nodes = list(syntax.walk_scope(tree))
        self.definitions: dict[str, ast.stmt] = {node.name: node for node in nodes if isinstance(node, DEFINITIONS)}
        self._imported = set().union(*(syntax.binds(node) for node in nodes if isinstance(node, IMPORTS)))
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        self._methods = {
            member.name: member for node in classes for member in node.body if isinstance(member, FUNCTIONS)
        }

    def declarations(self, statements: list[Statement]) -> set[Statement]:
        """Imports, functions, classes and constants, with whatever it takes to define them."""
        chosen: set[Statement] = set()
        computed: set[str] = set()
        for statement in statements:
            parts = (statement.node, *statement.guards)
            is_constant = isinstance(statement.node, ast.Assign | ast.AnnAssign) and not calls(*parts)
            if _declares(statement.node) or (is_constant and not any(syntax.reads(part) & computed for part in parts)):
                chosen.add(statement)
            else:
                computed |= self._binds(statement.node) | (self._changes(statement.node) - self._imported)
        return self.needed(statements, set(), chosen)

    def global_setup(self, statements: list[Statement]) -> set[Statement]:
        """Seeding and other global settings, which matter though the model reads no name from them."""
        return {
            statement
            for statement in statements
            if isinstance(statement.node, ast.Expr)
            and isinstance(statement.node.value, ast.Call)
            and _GLOBAL_SETUP.search(last_name(statement.node.value.func))
            and not self.trains(statement.node)
        }

    def needed(
        self,
        statements: list[Statement],
        wanted: set[str],
        forced: Collection[Statement] = (),
        given: Collection[str] = (),
    ) -> set[Statement]:
        """The forced statements, and those that give the wanted names their final values. Training is never needed."""
        changes = self._changes_before_training(statements)
        relevant = set(wanted)
        while True:
            kept, unresolved, count = set(), set(wanted), len(relevant)
            for statement in reversed(statements):
                bound = self._binds(statement.node).difference(given)
                if statement in forced or (
                    statement in changes and (bound & unresolved or changes[statement] & relevant)
                ):
                    kept.add(statement)
                    if not statement.guards and isinstance(statement.node, ast.Assign):
                        unresolved -= bound
                    read = self._reads_at_once(statement)
                    unresolved |= read
                    relevant |= read
            # A later statement may change an object that an earlier one needed: repeat until nothing is added.
            if len(relevant) == count:
                return kept

    def trains(self, node: ast.AST, seen: frozenset[ast.AST] = frozenset()) -> bool:
        for call in calls(node):
            if _TRAINS.fullmatch(ast.unparse(call.func)):
                return True
            name = last_name(call.func)
            callee = self.definitions.get(name) if isinstance(call.func, ast.Name) else self._methods.get(name)
            if isinstance(callee, FUNCTIONS) and callee not in seen:
                if any(self.trains(statement, seen | {callee}) for statement in callee.body):
                    return True
                seen |= {callee}
        return False

    def _reads_at_once(self, statement: Statement) -> set[str]:
        if isinstance(statement.node, DEFINITIONS):
            return syntax.reads(statement.node, deferred=False) | syntax.reach(statement.guards, self.definitions)
        return syntax.reach((statement.node, *statement.guards), self.definitions)

    def _changes_before_training(self, statements: list[Statement]) -> dict[Statement, set[str]]:
        """For each statement that does not train, what it changes. A reload of the best epoch needs the training."""
        changes: dict[Statement, set[str]] = {}
        trained: set[str] = set()
        for statement in statements:
            if self.trains(statement.node):
                trained |= self._reads_at_once(statement)
            else:
                changes[statement] = self._changes(statement.node) - trained
                trained -= self._binds(statement.node) - syntax.reads(statement.node, deferred=False)
        return changes

    def _binds(self, node: ast.stmt) -> set[str]:
        callees = [self.definitions.get(last_name(call.func)) for call in calls(node)]
        return syntax.binds(node).union(*(syntax.declared_global(f) for f in callees if isinstance(f, FUNCTIONS)))

    def _changes(self, statement: ast.stmt) -> set[str]:
        """The names whose objects the statement seems to alter in place."""
        names: set[str] = set()
        nodes = list(syntax.walk_scope(statement))
        for node in nodes:
            is_stored_to = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
            if is_stored_to or (isinstance(node, ast.Call) and last_name(node.func) == "load_state_dict"):
                names.add(root_name(node))
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                verb = last_name(call.func)
                if isinstance(call.func, ast.Attribute) and root_name(call) not in self._imported:
                    names |= set() if _ONLY_USES.match(verb) else {root_name(call)}
                elif _CHANGES_ITS_ARGUMENT.search(verb) and "download" not in verb:
                    names |= set(map(root_name, call.args))
        for loop in reversed(nodes):
            if isinstance(loop, ast.For) and names & syntax.binds(loop.target):
                names = (names - syntax.binds(loop.target)) | (syntax.reads(loop.iter) - self._imported)
        # A loop that calls the model is an evaluation, whatever else it does to it.
        return names - {call.func.id for call in calls(statement) if isinstance(call.func, ast.Name)}


def _declares(node: ast.stmt) -> bool:
    """An import, a definition, or something that imports depend on."""
    if isinstance(node, ast.Try):
        return any(map(_declares, node.body))
    if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign):
        return ast.unparse(node).startswith(("sys.path", "os.environ", "site.addsitedir"))
    return isinstance(node, (*IMPORTS, *DEFINITIONS))
