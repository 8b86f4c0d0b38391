"""Settles the model's inputs: those given, then its own examples, then guesses."""

from collections.abc import Iterable
from inspect import Parameter

import torch
from torch import nn

from tdebug.loading import questions
from tdebug.loading.errors import describe, did_you_mean, some
from tdebug.loading.inputs import candidates
from tdebug.loading.inputs.dry_run import DryRun
from tdebug.loading.inputs.examples import ExampleInputs
from tdebug.loading.inputs.factory import InputFactory, Inputs
from tdebug.loading.inputs.search import Guess, probe
from tdebug.loading.inputs.specs import parse_shape
from tdebug.protocol.options import FormField, LoadOptions, Refusal

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class InputResolver:
    def __init__(self, factory: InputFactory, options: LoadOptions) -> None:
        self._factory = factory
        self._options = options
        self._name = getattr(factory.model, "__name__", type(factory.model).__name__)
        self._parameters = candidates.forward_signature(factory.model).parameters
        self._positional = [name for name, p in self._parameters.items() if p.kind in _POSITIONAL]
        self.guessed = False

    def complete(self, examples: Iterable[ExampleInputs]) -> Inputs:
        if getattr(candidates.forward_of(self._factory.model), "__name__", "") == "_forward_unimplemented":
            raise Refusal(f"{self._name} has no forward method. Name one of its parts, or a function that calls it.")
        given = self._factory.parse(self._options.inputs)
        self._check(given)
        if given.args or (given.kwargs and not self._missing(given)):
            return self._guess(given)
        for example in examples:
            inputs = self._overridden(example, given.kwargs)
            if example.trusted or self._factory.dry_runner.run(*self._factory.draft(inputs)).error is None:
                self._factory.notes += [f"Inputs are from {example.origin}."] if example.origin else []
                return inputs
        return self._guess(given)

    def _overridden(self, example: ExampleInputs, named: dict[str, object]) -> Inputs:
        args, kwargs = list(example.inputs.args), dict(example.inputs.kwargs)
        # A file's example_inputs stay where it put them: the wrong device may be the very bug.
        if example.origin or self._options.device or self._options.dtype:
            args, kwargs = self._factory.placed((args, kwargs))
        for name, value in named.items():
            if name in self._positional[: len(args)]:
                args[self._positional.index(name)] = value
            else:
                kwargs[name] = value
        return Inputs(args, kwargs)

    def _check(self, given: Inputs) -> None:
        kinds = {parameter.kind for parameter in self._parameters.values()}
        takes = f"It takes {some(self._parameters, 20) or 'none'}."
        if len(given.args) > len(self._positional) and Parameter.VAR_POSITIONAL not in kinds:
            raise Refusal(f"{len(given.args)} unnamed inputs are too many for {self._name}. {takes}")
        for name in given.kwargs:
            if name in self._positional[: len(given.args)]:
                raise Refusal(f"The input {name} is given twice: by its name, and by its position.")
            if name not in self._parameters and Parameter.VAR_KEYWORD not in kinds:
                raise Refusal(f"{self._name} has no input {name}.{did_you_mean(name, self._parameters)} {takes}")

    def _missing(self, given: Inputs) -> list[Parameter]:
        named = [parameter for parameter in self._parameters.values() if parameter.kind not in _VARIADIC]
        wanted = [parameter.name for parameter in named if parameter.default is Parameter.empty]
        # In Transformers every input is optional, and the model says which one is not really.
        model, supplied = self._factory.model, {*self._positional[: len(given.args)], *given.kwargs}
        if not wanted and not supplied & {"inputs_embeds", "encoder_outputs"}:
            wanted = [getattr(model, "main_input_name", named[0].name if named and named[0].default is None else "")]
        if not supplied and getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True:
            wanted.append("decoder_input_ids")
        if self._parameters and not named and not given.args and not given.kwargs:
            return [Parameter("input", Parameter.POSITIONAL_ONLY)]
        return [parameter for parameter in named if parameter.name in wanted and parameter.name not in supplied]

    def _guess(self, given: Inputs) -> Inputs:
        missing = self._missing(given)
        if not missing:
            return given
        guess, run = self._probe(given, missing)
        if "NoneType" in str(run.error):
            # An input that defaults to None may be needed all the same.
            supplied = {*self._positional[: len(given.args)], *given.kwargs, *(p.name for p in missing)}
            more = missing + [p for name, p in self._parameters.items() if p.default is None and name not in supplied]
            if more != missing and (second := self._probe(given, more))[1].error is None:
                missing, (guess, run) = more, second
        if isinstance(run.error, ImportError | NameError):
            raise Refusal(f"{self._name} cannot run: {describe(run.error)}")
        if run.error:
            blanks = [FormField("-i", p.name, spec, questions.annotation_text(p)) for p, spec in zip(missing, guess)]
            prompt = f"Could not guess the inputs of {self._name}: {some(p.name for p in missing)}."
            detail = f"The guess that got furthest (the fault may be the guess's) ended in {describe(run.error)}"
            if isinstance(self._factory.model, nn.Module) and isinstance(run.error, AssertionError | AttributeError):
                detail += "\nIf the model must be prepared first, add --setup 'model.METHOD(...)'."
            raise questions.fill_in(prompt, blanks, self._options, detail)
        self.guessed = True
        shown = ", ".join(f"{parameter.name}={spec}" for parameter, spec in zip(missing, guess))
        self._factory.notes.append(f"Guessed the input {shown}. Give the real one with -i.")
        return self._filled(given, missing, guess)

    def _probe(self, given: Inputs, missing: list[Parameter]) -> tuple[Guess, DryRun]:
        factory = self._factory
        choices = [[self._typed(spec) for spec in candidates.candidates(factory.model, p)] for p in missing]
        return probe(choices, lambda guess: factory.dry_runner.run(*factory.draft(self._filled(given, missing, guess))))

    def _filled(self, given: Inputs, missing: list[Parameter], guess: Guess) -> Inputs:
        inputs = Inputs(list(given.args), dict(given.kwargs))
        for parameter, spec in zip(missing, guess):
            is_next = self._positional[len(inputs.args) :][:1] == [parameter.name]
            if is_next or parameter.kind is Parameter.POSITIONAL_ONLY:
                inputs.args.append(self._factory.value(spec, named=True))
            else:
                inputs.kwargs[parameter.name] = self._factory.value(spec, named=True)
        return inputs

    def _typed(self, spec: str) -> str:
        """A float spec in the model's own precision."""
        is_float = parse_shape(spec.removesuffix(":rand")) is not None
        dtype = self._factory.model_dtype
        return f"{spec}:{str(dtype).removeprefix('torch.')}" if is_float and dtype != torch.float32 else spec
