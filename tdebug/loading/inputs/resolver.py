"""Settles the model's inputs: those given, then its own examples, then guesses."""

from collections.abc import Iterable
from inspect import Parameter

import torch
from torch import nn

from tdebug.loading import questions
from tdebug.loading.errors import describe, did_you_mean, some
from tdebug.loading.inputs.candidates import candidate_specs
from tdebug.loading.inputs.dry_run import DryRun
from tdebug.loading.inputs.examples import ExampleInputs
from tdebug.loading.inputs.factory import InputFactory, Inputs
from tdebug.loading.inputs.search import Guess, InputSearch
from tdebug.loading.inputs.specs import TensorSpec, parse_shape
from tdebug.loading.signatures import VARIADIC, annotation_text, forward_of, forward_signature, name_of
from tdebug.protocol.options import FormField, LoadOptions, Refusal

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class InputResolver:
    def __init__(self, factory: InputFactory, options: LoadOptions) -> None:
        self._factory = factory
        self._options = options
        self._name = name_of(factory.model)
        self._parameters = forward_signature(factory.model).parameters
        self._positional = [name for name, p in self._parameters.items() if p.kind in _POSITIONAL]
        self._named = {name: p for name, p in self._parameters.items() if p.kind not in VARIADIC}
        self.guessed = False

    def complete(self, examples: Iterable[ExampleInputs]) -> Inputs:
        if getattr(forward_of(self._factory.model), "__name__", "") == "_forward_unimplemented":
            raise Refusal(f"{self._name} has no forward method. Name one of its parts, or a function that calls it.")
        given = self._factory.parse(self._options.inputs)
        self._check(given)
        inputs = self._completed(given, examples)
        self._note_swallowed(given, inputs)
        return inputs

    def _completed(self, given: Inputs, examples: Iterable[ExampleInputs]) -> Inputs:
        if given.args or (given.kwargs and not self._missing(given)):
            return self._guess(given)
        for example in examples:
            inputs = self._overridden(example, given.kwargs)
            if example.trusted or self._may_work(inputs):
                if example.origin:
                    self._factory.notes.append(f"Inputs are from {example.origin}.")
                return inputs
        return self._guess(given)

    def _note_swallowed(self, given: Inputs, inputs: Inputs) -> None:
        """A misspelled name raises no error in a forward that takes **kwargs."""
        unknown = [name for name in given.kwargs if name not in self._named]
        if not unknown:
            return
        run = self._factory.dry_run(inputs)
        catch_all = next(name for name, p in self._parameters.items() if p.kind is Parameter.VAR_KEYWORD)
        for name in unknown:
            if name in run.used:
                continue
            # Only a tensor can be followed, and only a run that ended shows that it was never used.
            is_certain = run.error is None and isinstance(given.kwargs[name], TensorSpec | torch.Tensor)
            effect = "no tensor operation uses it" if is_certain else "it may be ignored"
            hint = did_you_mean(name, self._named)
            self._factory.notes.append(
                f"{self._name} has no input {name}: it goes into **{catch_all}, and {effect}.{hint}"
            )

    def _may_work(self, inputs: Inputs) -> bool:
        run = self._factory.dry_run(inputs)
        return run.error is None or run.out_of_memory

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
            if name not in self._named and Parameter.VAR_KEYWORD not in kinds:
                raise Refusal(f"{self._name} has no input {name}.{did_you_mean(name, self._named)} {takes}")

    def _missing(self, given: Inputs) -> list[Parameter]:
        named = list(self._named.values())
        wanted = [parameter.name for parameter in named if parameter.default is Parameter.empty]
        # In Transformers every input is optional, and the model says which one is needed.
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
        guess, run = self._search(given, missing)
        if "NoneType" in str(run.error):
            # An input that defaults to None may be needed all the same.
            supplied = {*self._positional[: len(given.args)], *given.kwargs, *(p.name for p in missing)}
            more = missing + [p for name, p in self._parameters.items() if p.default is None and name not in supplied]
            if more != missing and (second := self._search(given, more))[1].error is None:
                missing, (guess, run) = more, second
        if isinstance(run.error, ImportError | NameError):
            raise Refusal(f"{self._name} cannot run: {describe(run.error)}")
        if run.error:
            raise self._question(missing, guess, run.error, run)
        self.guessed = True
        self._factory.notes.append(f"Guessed the input {_guess_text(missing, guess)}. Give the real one with -i.")
        return self._filled(given, missing, guess)

    def _question(self, missing: list[Parameter], guess: Guess, error: BaseException, run: DryRun) -> Refusal:
        # A guess that the first layer accepted may be right, and the fault the model's own.
        may_work = run.passed_a_layer or run.out_of_memory
        fields = [
            FormField("-i", p.name, spec if may_work else "", annotation_text(p)) for p, spec in zip(missing, guess)
        ]
        names, shown = some(parameter.name for parameter in missing), _guess_text(missing, guess)
        if run.out_of_memory:
            prompt = f"There is not enough free memory to try a guess for the inputs of {self._name}: {names}."
            detail = f"The guess {shown} may be right. It ended in {describe(error)}"
        else:
            prompt = f"Could not guess the inputs of {self._name}: {names}."
            detail = f"The guess that got furthest, {shown}, may itself be the cause of {describe(error)}"
        if isinstance(self._factory.model, nn.Module) and isinstance(error, AssertionError | AttributeError):
            detail += "\nIf the model must be prepared first, add --setup 'model.METHOD(...)'."
        return questions.form(prompt, fields, self._options, detail)

    def _search(self, given: Inputs, missing: list[Parameter]) -> tuple[Guess, DryRun]:
        choices = [list(map(self._in_model_dtype, specs)) for specs in candidate_specs(self._factory.model, missing)]
        return InputSearch(choices, lambda guess: self._factory.dry_run(self._filled(given, missing, guess))).find()

    def _filled(self, given: Inputs, missing: list[Parameter], guess: Guess) -> Inputs:
        inputs = Inputs(list(given.args), dict(given.kwargs))
        for parameter, spec in zip(missing, guess):
            is_next = self._positional[len(inputs.args) :][:1] == [parameter.name]
            if is_next or parameter.kind is Parameter.POSITIONAL_ONLY:
                inputs.args.append(self._factory.value(spec, named=True))
            else:
                inputs.kwargs[parameter.name] = self._factory.value(spec, named=True)
        return inputs

    def _in_model_dtype(self, spec: str) -> str:
        is_float = parse_shape(spec.removesuffix(":rand")) is not None
        dtype = self._factory.model_dtype
        return f"{spec}:{str(dtype).removeprefix('torch.')}" if is_float and dtype != torch.float32 else spec


def _guess_text(parameters: list[Parameter], guess: Guess) -> str:
    return ", ".join(f"{parameter.name}={spec}" for parameter, spec in zip(parameters, guess))
