"""Builds the model of a Python file, the way the file itself would where that is possible."""

import ast
import copy
import inspect
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from tdebug.loading import questions
from tdebug.loading.building.constructor import Constructor, is_config_name
from tdebug.loading.building.discovery import ConstructorCall, ModelDiscovery, is_builder, resolve
from tdebug.loading.building.forms import FormMaker
from tdebug.loading.errors import MissingArguments, Unavailable, describe, did_you_mean, headline, root_cause, some
from tdebug.loading.memory import isolated
from tdebug.loading.signatures import name_of, parameters_of, required_of, takes_any_keyword
from tdebug.loading.source import expressions, syntax
from tdebug.loading.source.model_file import CodeBlock, ModelFile
from tdebug.loading.source.placeholders import reason_of, reasons_behind
from tdebug.loading.weights.checkpoint import Hyperparameters
from tdebug.protocol.options import FormField, LoadOptions, Refusal

_CONSTRUCT = "__tdebug_construct__"


@dataclass
class BuiltModel:
    model: Any
    line: int = 0  # of the statement that built it
    # The file's own calls of the model, each with the statements that come before it.
    uses: list[tuple[CodeBlock, ast.Call]] = field(default_factory=list)
    is_main: bool = True  # the one that the file's example_inputs are for
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # the arguments that came from the checkpoint


class ModelBuilder:
    def __init__(self, model_file: ModelFile, file: str, options: LoadOptions, saved: Hyperparameters) -> None:
        self._model_file = model_file
        self._file = file  # as typed, for the commands that are offered
        self._options = options
        self._arguments = expressions.pairs("-a", options.arguments)
        self._constructor = Constructor(self._arguments, model_file.namespace, saved)
        self._discovery = ModelDiscovery(model_file)
        self._forms = FormMaker(self._constructor, model_file, options)

    def build(self, name: str) -> BuiltModel:
        """Try each way of building the named model (or the file's main one) until one works."""
        name = name or self._main_name()
        errors: list[BaseException] = []
        for recipe in self._recipes(name):
            try:
                built = recipe()
            except MissingArguments as missing:
                if errors and isinstance(errors[0], NameError | Unavailable) and _raised_in_constructor(errors[0]):
                    break  # other arguments would not help
                detail = f"The file's own way failed: {describe(self._cause(errors[0]))}" if errors else ""
                raise self._forms.for_arguments(missing, detail) from None
            except Refusal:
                raise
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code; reported below or as a note
                errors.append(root_cause(error))
                continue
            if errors:
                self._model_file.notes.append(
                    f"The file's own way of building it failed: {headline(self._cause(errors[0]))}"
                )
            mains = self._discovery.candidates()
            built.is_main = name in mains or any(self._model_file.namespace.get(main) is built.model for main in mains)
            built.hyperparameters = self._constructor.from_checkpoint
            return built
        raise self._failure(name, errors[0]) from errors[0]

    def _cause(self, error: BaseException) -> BaseException:
        """For a name that has no value, the failure of the statement that should have given it one."""
        for statement, earlier in reversed(self._model_file.failures):
            if isinstance(error, NameError) and error.name in syntax.binds(statement):
                error = earlier
        return error

    def _main_name(self) -> str:
        names = self._discovery.candidates()
        if len(names) > 1:
            prompt = f"{self._file} has several models: {some(names, 20)}."
            raise self._picker(prompt, names)
        if not names:
            failures = "".join(f"\n{describe(error)}" for _, error in self._model_file.failures[:1])
            raise Refusal(f"Found no nn.Module and no function of tensors in {self._file}.{failures}")
        if twins := self._discovery.twins_of(names[0]):
            self._model_file.notes.append(f"Opened {names[0]}. The same call also builds {some(twins)}.")
        return names[0]

    def _picker(self, prompt: str, names: list[str]) -> Refusal:
        return questions.picker(
            prompt, {f"{self._file}:{name}": self._fields_for(name) for name in names}, self._options
        )

    def _fields_for(self, name: str) -> list[FormField]:
        """What the user would be asked for after choosing this model."""
        unset = [other for other in self._unset_globals(name) if self._stays_unset(other)]
        return self._argument_fields(name) + self._forms.global_fields(unset)

    def _stays_unset(self, name: str) -> bool:
        """Whether a constant is set only in branches that are not taken. Computed globals may read data: not tried."""
        model_file = self._model_file
        nodes = [statement.node for statement in model_file.top.own if name in syntax.binds(statement.node)]
        if not nodes or not all(isinstance(node, ast.Assign) and not syntax.reads(node) for node in nodes):
            return False
        return name not in model_file.prepare(model_file.top, ast.Name(name, ast.Load()))

    def _argument_fields(self, name: str) -> list[FormField]:
        builder: Any = self._model_file.namespace.get(name)
        if not is_builder(builder) or self._usable_sites(builder) or self._global_configs(builder):
            return []
        try:
            with isolated():
                self._constructor.check_arguments(builder)
        except MissingArguments as missing:
            return self._forms.argument_fields(missing)[0]
        except (Exception, SystemExit):  # noqa: BLE001 - a config that fails is reported if this model is chosen
            return []
        return []

    def _recipes(self, name: str) -> Iterator[Callable[[], BuiltModel]]:
        model_file, discovery = self._model_file, self._discovery
        code = expressions.parse_code(name)
        if len(code) != 1 or not isinstance(code[0], ast.Expr):
            raise Refusal(f"Cannot read {name!r}: after the colon comes a name or a Python expression.")
        node = code[0].value
        value = resolve(node, model_file.namespace)
        block = discovery.variable_block(name) if isinstance(node, ast.Name) and not is_builder(value) else None
        if block and (value is None or block is model_file.top):
            yield from self._variable_recipes(block, name)
            return
        if is_builder(value) or (inspect.isfunction(value) and (self._arguments or not parameters_of(value))):
            yield from self._builder_recipes(value, node)
            return
        if isinstance(node, ast.Name) and (value is None or reason_of(value)):
            raise self._unknown(name)
        yield partial(self._from_expression, node)

    def _variable_recipes(self, block: CodeBlock, name: str) -> Iterator[Callable[[], BuiltModel]]:
        sites = [site for site in self._discovery.sites if site.block is block and site.variable == name]
        if self._arguments and not sites:
            raise Refusal(f"-a has no constructor call to change: {name} is not built by one. Try --define.")
        for site in sites:
            self._amend(site.call, site.builder)
        yield partial(self._from_variable, block, name, sites[-1].call.lineno if sites else 0)
        if len({site.builder for site in sites}) == 1 and not self._model_file.has_example:
            yield partial(self._from_defaults, sites[0].builder, _callee(sites[0].call))

    def _builder_recipes(self, builder: Any, node: ast.expr) -> Iterator[Callable[[], BuiltModel]]:
        """The file's own calls, then the file's config, then defaults."""
        yield from (partial(self._from_site, site) for site in self._usable_sites(builder)[:3])
        if configs := self._global_configs(builder):
            yield partial(self._from_defaults, builder, node, configs)
        yield partial(self._from_defaults, builder, node)

    def _usable_sites(self, builder: Any) -> list[ConstructorCall]:
        """The file's own calls (directly, or through a factory), then those in a factory with no arguments."""
        sites = self._discovery.sites
        direct = [site for site in sites if site.builder is builder]
        factories = {site.block.function for site in direct if self._is_factory(site.block.function)}
        own = [site for site in direct if site.block.function not in factories]
        own += [
            s for s in sites if syntax.last_name(s.call.func) in factories and not self._is_factory(s.block.function)
        ]
        inner = [s for s in direct if s.block.function in factories and not self._required(s.block.function)]
        if self._arguments:
            # A factory that does not take the argument may call a class that does.
            inner += [site for site in sites if site.block.function == name_of(builder)]
            inner.sort(key=lambda site: all(site.block.function != syntax.last_name(s.call.func) for s in own))
        return [site for site in own + inner if self._accepts(site.builder) and not self._needs_caller(site)]

    def _needs_caller(self, site: ConstructorCall) -> bool:
        """Whether the call passes on an argument of its function, which the file never calls."""
        call = copy.deepcopy(site.call)
        self._amend(call, site.builder)
        return self._model_file.needs_caller(site.block.before(site.statement), call)

    def _global_configs(self, builder: Any) -> list[str]:
        """The config parameters for which the file has a global of the same name."""
        bound = {name for statement in self._model_file.top.own for name in syntax.binds(statement.node)}
        bound -= self._constructor.replaced(builder)
        return [name for name in required_of(builder) if name in bound and is_config_name(name)]

    def _is_factory(self, name: str) -> bool:
        return is_builder(self._model_file.namespace.get(name))

    def _required(self, name: str) -> list[str]:
        return required_of(self._model_file.namespace[name])

    def _accepts(self, builder: Any) -> bool:
        return takes_any_keyword(builder) or all(n.partition(".")[0] in parameters_of(builder) for n in self._arguments)

    def _from_site(self, site: ConstructorCall) -> BuiltModel:
        shown = textwrap.shorten(site.source, 80, placeholder=" ...")
        self._amend(site.call, site.builder)
        namesakes = [s for s in self._discovery.sites if s.block is site.block and s.variable == site.variable]
        if site.variable and len(namesakes) == 1 and not site.statement.guards:
            built = self._from_variable(site.block, site.variable, site.call.lineno)
        else:
            names = self._model_file.prepare(site.block.before(site.statement), site.call)
            uses = self._uses(site.block, site.variable if len(namesakes) == 1 else None, site.call)
            built = BuiltModel(self._model_file.build(site.call, names), site.call.lineno, uses)
        if not self._model_file.has_example:
            changed = ", with your -a" if self._arguments else ""
            self._model_file.notes.append(f"Built as on line {site.call.lineno}{changed}: {shown}")
        return built

    def _from_variable(self, block: CodeBlock, name: str, line: int) -> BuiltModel:
        names = self._model_file.prepare(block, ast.Name(name, ast.Load()))
        if name not in names:
            raise next(
                (e for s, e in self._model_file.failures if name in syntax.binds(s)),
                NameError(f"name {name!r} is not defined"),
            )
        if reason := reason_of(names[name]):
            raise Unavailable(reason)
        assignments = [statement.node.lineno for statement in block.own if name in syntax.binds(statement.node)]
        return BuiltModel(names[name], line or assignments[0], self._uses(block, name))

    def _from_defaults(self, builder: Any, node: ast.expr, own: Sequence[str] = ()) -> BuiltModel:
        """`own` are the file's globals to pass for the parameters of the same names."""
        self._model_file.namespace[_CONSTRUCT] = self._constructor
        keywords = [ast.keyword(name, ast.Name(name, ast.Load())) for name in own]
        call = ast.Call(ast.Name(_CONSTRUCT, ast.Load()), [node], keywords)
        names = self._model_file.prepare(self._model_file.top, call)
        model = self._model_file.build(call, names, typed=True)
        if parameters_of(builder):
            configs = "".join(f" and {name}()" for name in dict.fromkeys(self._constructor.configs))
            configs += "".join(f" and the file's {name}" for name in own)
            given = "your -a, its defaults" if self._arguments else "its defaults"
            if configs or not (self._arguments or self._constructor.from_checkpoint):
                self._model_file.notes.append(f"Built {ast.unparse(node)} with {given}{configs}.")
        return BuiltModel(model, getattr(getattr(builder, "__code__", None), "co_firstlineno", 0))

    def _from_expression(self, node: ast.expr) -> BuiltModel:
        if self._arguments and not isinstance(node, ast.Call):
            raise Refusal(f"-a is for a class or a factory, and {ast.unparse(node)} is neither. Inputs take -i.")
        if self._arguments and isinstance(node, ast.Call):
            self._amend(node, resolve(node.func, self._model_file.namespace))
        names = self._model_file.prepare(self._model_file.top, node)
        model = self._model_file.build(node, expressions.with_torch(names), typed=True)
        uses = [use for block in self._discovery.blocks for use in self._uses(block, ast.unparse(node))]
        return BuiltModel(model, uses=[] if isinstance(model, nn.Module) else uses)

    def _amend(self, call: ast.Call, builder: Any) -> None:
        """Route the call through the constructor, without the arguments that it replaces: they need not be computed."""
        dropped = self._constructor.replaced(builder)
        if not dropped or syntax.last_name(call.func) == _CONSTRUCT:
            return
        self._model_file.namespace[_CONSTRUCT] = self._constructor
        names = list(parameters_of(builder)) if callable(builder) else []
        replaced = [index for index, name in enumerate(names[: len(call.args)]) if name in dropped]
        if replaced and len(call.args) <= len(names) and not any(isinstance(a, ast.Starred) for a in call.args):
            call.keywords += [ast.keyword(n, value) for n, value in list(zip(names, call.args))[replaced[0] :]]
            del call.args[replaced[0] :]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in dropped]
        call.args.insert(0, call.func)
        call.func = ast.copy_location(ast.Name(_CONSTRUCT, ast.Load()), call)

    def _uses(
        self, block: CodeBlock, name: str | None, made: ast.Call | None = None
    ) -> list[tuple[CodeBlock, ast.Call]]:
        return [
            (block.before(statement), call)
            for statement in block.own
            if not isinstance(statement.node, syntax.LOOPS)
            for call in syntax.calls(statement.node)
            if call.func is made or (name and ast.unparse(call.func) in (name, f"{name}.forward"))
        ]

    def _unknown(self, name: str) -> Refusal:
        if reason := self._model_file.explain(name):
            return Refusal(f"{name} could not be defined: {reason}")
        models = self._discovery.candidates()
        known = [*self._model_file.slicer.definitions, *models]
        prompt = f"{self._file} has nothing called {name}.{did_you_mean(name, known)}"
        return self._picker(prompt, models) if models else Refusal(prompt)

    def _failure(self, name: str, error: BaseException) -> Refusal:
        message = f"Building {name} failed: {describe(self._cause(error))}"
        if isinstance(error, NameError) and error.name and self._is_variable(error.name):
            return self._forms.for_globals(list(dict.fromkeys([error.name, *self._unset_globals(name)])), message)
        if isinstance(error, NameError):
            failures = self._model_file.failures
            stars = [e for s, e in failures if isinstance(s, ast.ImportFrom) and not syntax.binds(s)]
            return Refusal(f"{message}\nIt may come from this import: {describe(stars[0])}" if stars else message)
        if reasons := reasons_behind(error):
            return Refusal("\n".join([message, *reasons]))
        if self._constructor.builder and self._constructor.unset and not isinstance(error, ImportError):
            return self._forms.for_unset_fields(self._constructor.builder, self._constructor.unset, message)
        return Refusal(message)

    def _is_variable(self, name: str) -> bool:
        return name in syntax.binds(self._model_file.source.tree) or self._discovery.variable_block(name) is not None

    def _unset_globals(self, model: str) -> list[str]:
        """The globals that the model reads and that have no value so far."""
        model_file = self._model_file
        calls = [site.call for site in self._discovery.sites if model in (site.variable, name_of(site.builder))]
        read = syntax.reach([*calls[:1], ast.Name(model, ast.Load())], model_file.slicer.definitions) - {model}
        unset = read & syntax.binds(model_file.source.tree) - model_file.namespace.keys()
        return sorted(unset)


def _callee(call: ast.Call) -> ast.expr:
    return call.args[0] if syntax.last_name(call.func) == _CONSTRUCT else call.func


def _raised_in_constructor(error: BaseException) -> bool:
    return any(frame.name == "__init__" for frame in traceback.extract_tb(error.__traceback__))
