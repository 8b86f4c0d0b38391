"""A model file, of which only the needed statements have run."""

import ast
import builtins
import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from tdebug.loading.errors import MissingArguments, describe, did_you_mean, headline, short_path, some, user_code
from tdebug.loading.memory import SMALL_MODEL, MemoryGuard
from tdebug.loading.source import expressions, syntax
from tdebug.loading.source.importing import ParsedFile, import_file
from tdebug.loading.source.placeholders import reason_of
from tdebug.loading.source.slicing import Slicer, Statement, pruned, statements_of
from tdebug.protocol.options import Refusal
from tdebug.tensors import devices

_PLAIN_VALUES = {"dict", "list", "tuple", "set", "range", "len", "int", "float", "getLogger", "namedtuple", "TypeVar"}


@dataclass
class CodeBlock:
    """Statements that run in turn: the file's top level and `__main__` block, then perhaps a function's body."""

    outer: list[Statement]
    inner: list[Statement] = field(default_factory=list)
    function: str = ""
    unknown: frozenset[str] = frozenset()  # the function's parameters that have no default, and that no call gives

    @property
    def own(self) -> list[Statement]:
        return self.inner if self.function else self.outer

    def before(self, statement: Statement) -> "CodeBlock":
        earlier = self.own[: self.own.index(statement)]
        return replace(self, inner=earlier) if self.function else CodeBlock(earlier)


class ModelFile:
    def __init__(self, source: ParsedFile, defines: dict[str, str], typed: list[ast.stmt], notes: list[str]) -> None:
        """`typed` is code from the command line, whose names must have their values too."""
        self.source = source
        self.name = short_path(source.path)
        self.namespace: dict[str, Any] = {}
        self.notes = notes
        self.slicer = Slicer(source.tree)
        self.imported = [node for node in source.tree.body if not syntax.is_main_block(node)]
        self.top = CodeBlock(statements_of(s for node in source.tree.body for s in _unwrapped(node)))
        self.has_example = any("example_inputs" in syntax.binds(node) for node in self.imported)
        self.failures: list[tuple[ast.stmt, BaseException]] = []
        self._defines = defines
        self._typed = typed
        self._done: set[ast.stmt] = set()
        self._bound: dict[ast.stmt, dict[str, Any]] = {}
        self._check_defines()

    def open(self, *, whole: bool) -> None:
        """Import the file: all of it, or only its declarations."""

        def run(module: ModuleType) -> None:
            self.namespace = vars(module)
            self._apply_defines(self.namespace, None)
            statements = [statement for statement in self.top.outer if statement.top in self.imported]
            if not whole:
                return self._run(statements, self.slicer.declarations(statements), self.namespace)
            allowance = devices.free_host_memory() // 4  # generous, since sizing runs a statement a second time
            for statement in self.imported:
                if error := self._execute(statement, statement, self.namespace, allowance):
                    self.failures.append((statement, error))
            self._done.update(statement.node for statement in statements)

        with user_code(f"Importing {self.name}"):
            import_file(self.source, run)

    @property
    def made(self) -> dict[str, Any]:
        """Whatever the statements that have run have bound, in any block."""
        return {name: item for bound in self._bound.values() for name, item in bound.items()}

    def blocks(self) -> list[CodeBlock]:
        functions = [node for node in self.slicer.definitions.values() if isinstance(node, ast.FunctionDef)]
        return [self.top, *map(self._block_of, functions)]

    def plan(self, block: CodeBlock, wanted: Iterable[ast.AST]) -> set[Statement]:
        """The statements that have yet to run before the expressions can be evaluated."""
        names = syntax.reach(wanted, self.slicer.definitions)
        needed = self.slicer.needed(block.outer + block.inner, names, given=self._defines)
        return {statement for statement in needed if statement.node not in self._done}

    def prepare(self, block: CodeBlock, wanted: ast.expr) -> dict[str, Any]:
        """Run what a model needs, and return the names to evaluate it in."""
        statements = block.outer + block.inner
        extras = [ast.Name(name, ast.Load()) for name in ("example_inputs", "loss_fn") if self.has_example]
        names = syntax.reach([wanted, *extras], self.slicer.definitions)
        names |= syntax.reach(self._typed, self.slicer.definitions) - {"model", "out"}
        names |= {name.partition(".")[0] for name in self._defines}
        needed = self.slicer.needed(statements, names, self.slicer.global_setup(statements), self._defines)
        self._run(block.outer, needed, self.namespace)
        local = dict(self.namespace) if block.function else self.namespace
        earlier_failures = len(self.failures)
        self._run(block.inner, needed, local)
        for index, (node, error) in enumerate(self.failures[earlier_failures:], earlier_failures):
            if isinstance(error, NameError) and error.name in block.unknown:  # the line itself is correct
                self.failures[index] = node, LookupError(f"no value is known for {error.name} of {block.function}()")
        return local

    def needs_caller(self, block: CodeBlock, expression: ast.expr) -> bool:
        """Whether the expression depends on a parameter of the block's function whose value is unknown."""
        if not block.unknown:
            return False
        earlier = [part for s in self.plan(block, [expression]) if s in block.inner for part in (s.node, *s.guards)]
        read = set[str]().union(*map(syntax.reads, [expression, *earlier]))
        # A global of the same name is most likely what the caller passes.
        return bool(read & block.unknown - syntax.binds(self.source.tree) - self._defines.keys())

    def evaluate(self, block: CodeBlock, expression: ast.expr) -> Any:
        """The value of an expression at the end of a block, leaving the file's globals as they are."""
        names = dict(self.namespace)
        self._run(block.outer + block.inner, self.plan(block, [expression]), names)
        return eval(self.source.compile(expression), names)

    def build(self, expression: ast.expr, names: dict[str, Any], *, typed: bool = False) -> Any:
        """Evaluate an expression that makes a model. One that was `typed` has no line in the file."""
        code = compile(ast.unparse(expression), "<target>", "eval") if typed else self.source.compile(expression)
        with MemoryGuard(lambda: [eval(code, dict(names))]):
            return eval(code, names)

    def add_notes(self) -> None:
        """Say what failed and what was skipped."""
        absent: dict[str, int] = {}
        for statement, error in self.failures:
            if isinstance(error, ModuleNotFoundError) and error.name:
                absent.setdefault(error.name, statement.lineno)
            else:
                self.notes.append(f"Line {statement.lineno} failed and was skipped: {headline(error)}")
        if absent:
            packages = some(f"{name} (line {line})" for name, line in absent.items())
            self.notes.append(f"Went on without what is not installed: {packages}.")
        skipped = [s.node for s in self.top.outer if s.node not in self._done and s.top in self.imported]
        skipped = [n for n in skipped if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
        if any(syntax.last_name(call.func) not in _PLAIN_VALUES for call in syntax.calls(*skipped)):
            lines = self._line_ranges(skipped)
            self.notes.append(
                f"Skipped what the model does not need in {self.name} (lines {lines}). "
                f"`tdebug run {self.name}` runs all of it, on the real data."
            )

    def line_of(self, name: str) -> int:
        return next((statement.node.lineno for statement in self.top.outer if name in syntax.binds(statement.node)), 0)

    def may_lack_a_package(self, definition: str) -> bool:
        """Whether one of the file's classes or functions may read a name that a failed import left without a value."""
        read = syntax.reach([ast.Name(definition, ast.Load())], self.slicer.definitions)
        if definition not in self.slicer.definitions:
            read.discard(definition)  # it is defined elsewhere, as nn.Sequential is
        undefined = read - self.namespace.keys() - vars(builtins).keys()
        return bool(undefined) or any(reason_of(self.namespace.get(name)) for name in read)

    def explain(self, name: str) -> str | None:
        """Why a name that the file defines has no value."""
        failures = [describe(error) for statement, error in self.failures if name in syntax.binds(statement)]
        return reason_of(self.namespace.get(name)) or next(iter(failures), None)

    def _run(self, statements: list[Statement], needed: set[Statement], names: dict[str, Any]) -> None:
        for top, group in itertools.groupby(statements, lambda statement: statement.top):
            # What ran earlier is bound again, so that each statement sees the values of its own place in the file.
            names.update(self._bound.get(top, {}))
            kept = {statement.node for statement in group if statement in needed} - self._done
            if not kept:
                continue
            self._done |= kept
            error: BaseException | None
            try:
                error = self._execute(top, pruned(top, kept), names, SMALL_MODEL)
            except (Refusal, MissingArguments):
                raise
            except (Exception, SystemExit) as raised:  # noqa: BLE001 - reported as a note, or if the model needs it
                error = raised
            if error:
                self.failures.append((top, error))

    def _execute(self, top: ast.stmt, statement: ast.stmt, names: dict[str, Any], allowance: int) -> ImportError | None:
        bound = syntax.binds(statement)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and bound and bound <= self._defines.keys():
            self._apply_defines(names, bound)
            return None

        def rebuild() -> list[object]:
            scratch = dict(names)
            exec(self.source.compile(statement), scratch)
            return [scratch.get(name) for name in bound]

        builds = bound and not any(isinstance(node, syntax.IMPORTS) for node in syntax.walk_scope(statement))
        before = dict(names)
        with MemoryGuard(rebuild, allowance) if builds else contextlib.nullcontext():
            error = self.source.execute(self._with_defines(statement), names)
        self._apply_defines(names, bound)
        changed = {name: names[name] for name in bound & names.keys() if before.get(name, before) is not names[name]}
        self._bound.setdefault(top, {}).update(changed)
        return error

    def _with_defines(self, statement: ast.stmt) -> ast.stmt:
        """Drop assignments to defined names from inside an `if` or a `with`."""
        if not self._defines or not isinstance(statement, ast.If | ast.With):
            return statement
        nodes = [statement.node for statement in statements_of([statement])]
        return pruned(statement, {n for n in nodes if (syntax.assigned_name(n) or [""])[0] not in self._defines})

    def _apply_defines(self, names: dict[str, Any], just_bound: set[str] | None) -> None:
        """Put --define's values in place of those just bound, or, at the start, set those that stand alone."""
        for name, text in self._defines.items():
            owner = name.partition(".")[0]
            if just_bound is None and owner == name:
                with contextlib.suppress(Refusal):  # it reads the file's names: it is set, or refused, further down
                    names[name] = expressions.evaluate(text, names)
            elif just_bound and owner in just_bound and owner in names:
                with user_code(f"--define {name}"):
                    expressions.set_field(names, name, expressions.evaluate(text, names))

    def _check_defines(self) -> None:
        known = {node.id for node in ast.walk(self.source.tree) if isinstance(node, ast.Name)}
        for name in self._defines:
            if (owner := name.partition(".")[0]) not in known:
                raise Refusal(f"--define {name}: {self.name} never uses {owner}.{did_you_mean(owner, known)}")

    def _block_of(self, function: ast.FunctionDef) -> CodeBlock:
        """A function's body, with its parameters set as the file's own call sets them."""
        spec = function.args
        positional = [parameter.arg for parameter in spec.posonlyargs + spec.args]
        given = dict(zip(reversed(positional), reversed(spec.defaults)))
        given |= {parameter.arg: default for parameter, default in zip(spec.kwonlyargs, spec.kw_defaults) if default}
        outer = [statement for statement in self.top.outer if statement.top in self.imported]
        args: list[ast.expr] = []
        keywords: dict[str, ast.expr] = {}
        for statement in self.top.outer:
            if found := [c for c in syntax.calls(statement.node) if ast.unparse(c.func) == function.name]:
                args, keywords = found[0].args, {k.arg: k.value for k in found[0].keywords if k.arg}
                outer = self.top.before(statement).outer
                break
        named = {*positional, *(parameter.arg for parameter in spec.kwonlyargs)}
        given |= {name: value for name, value in zip(positional, args) if not isinstance(value, ast.Starred)}
        given |= {name: value for name, value in keywords.items() if name in named}
        if spec.vararg:
            given[spec.vararg.arg] = ast.copy_location(ast.Tuple(args[len(positional) :], ast.Load()), function)
        if spec.kwarg:
            extra = {name: value for name, value in keywords.items() if name not in named}
            packed = ast.Dict([ast.Constant(name) for name in extra], list(extra.values()))
            given[spec.kwarg.arg] = ast.copy_location(packed, function)
        bindings: list[ast.stmt] = [
            ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value, lineno=value.lineno), value)
            for name, value in given.items()
        ]
        return CodeBlock(outer, statements_of(bindings + function.body), function.name, frozenset(named - given.keys()))

    def _line_ranges(self, skipped: list[ast.stmt]) -> str:
        runs = [list(run) for out, run in itertools.groupby(self.top.outer, lambda s: s.node in skipped) if out]
        spans = [(run[0].node.lineno, run[-1].node.end_lineno) for run in runs]
        return some(first if first == last else f"{first}-{last}" for first, last in spans)


def _unwrapped(node: ast.stmt) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.If) and syntax.is_main_block(node) else [node]
