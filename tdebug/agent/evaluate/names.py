"""The debugger's own names in an expression, and what they stand for at a place."""

from typing import Any

import torch
from torch import Tensor

from tdebug.agent.evaluate.place import Place, usable
from tdebug.agent.evaluate.tensors import TensorProvider
from tdebug.agent.run import Run
from tdebug.agent.views.attention import attention_of
from tdebug.agent.views.lookup import find_call, matching_calls
from tdebug.agent.views.naming import labels_of, naming_near
from tdebug.agent.views.tensors import named_gradients
from tdebug.engine.control.controller import LossPending
from tdebug.protocol.options import Refusal
from tdebug.recording.gradients import gradient_of
from tdebug.recording.lines import RETURNED
from tdebug.recording.log import Call
from tdebug.recording.structure import Opaque, rebuild, tensors_in, values_in
from tdebug.recording.values import Value
from tdebug.recording.variables import thaw
from tdebug.tensors import internals

_OF_A_CALL = ("module", "name", "args", "kwargs", "x", "out", "grad_out", "grad_in")
NAMES = (*_OF_A_CALL, "model", "loss", "step", "torch", "frame", "grad")
LATER_NAMES = ("at", "attention", "altered", "tokenizer", "tokens")  # The user's variables come before these.


class Absent(Exception):
    """One of our names has no value here. The message says why."""


class FrameNames:
    def __init__(self, names: dict[str, Any], tensors: TensorProvider) -> None:
        self.__names, self.__tensors = names, tensors

    def __getattr__(self, name: str) -> Any:
        if name not in self.__names:
            raise AttributeError(f"you have no variable {name} here")
        return usable(self.__names[name], self.__tensors)

    def __dir__(self) -> list[str]:
        return [name for name in self.__names if not name.startswith("__")]

    def __repr__(self) -> str:
        return f"<the user's variables: {', '.join(self.__dir__())}>"


class OtherCall:
    """What `at` returns."""

    def __init__(self, names: "Names", title: str) -> None:
        self.__names, self.__title = names, title

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dir__():
            raise AttributeError(f"a call has no {name}; it has {', '.join(self.__dir__())}")
        try:
            return self.__names.value(name)
        except Absent as why:
            raise Refusal(str(why)) from None

    def __dir__(self) -> list[str]:
        return [*_OF_A_CALL, "attention"]

    def __repr__(self) -> str:
        return f"<the call of {self.__title}>"


class Names:
    """For one evaluation. Where a value is not quite what the name suggests, it adds to `notes`."""

    def __init__(self, run: Run, tensors: TensorProvider, place: Place, notes: list[str]) -> None:
        self._run, self._tensors, self._place, self._notes = run, tensors, place, notes

    def value(self, name: str) -> Any:
        """Raises Absent."""
        run, place = self._run, self._place
        if name in LATER_NAMES:
            return self._later(name)
        if name in _OF_A_CALL:
            if place.call is None:
                raise Absent("this line is in no module" if place.at_line else "no module or op has been called yet")
            return self._of_call(name, place.call)
        if name == "model":
            return self._live_module(name, run.model)
        if name == "frame":
            return self._present(
                None if run.saved and not place.moment else FrameNames(place.variables(run), self._tensors)
            )
        return self._loss() if name == "loss" else {"torch": torch, "grad": self._gradient, "step": place.step}[name]

    def _later(self, name: str) -> Any:
        run, call = self._run, self._place.call
        if name == "at":
            return self._at
        if name == "attention" and call is not None:
            try:
                with internals.Quiet():
                    value = attention_of(run, call)
            except Refusal as refusal:
                raise Absent(str(refusal)) from None
            self._notes += [f"attention is {note}" for note in filter(None, [run.cache["note", value.id]])]
            return self._tensors.tensor_of(value)
        if name == "tokenizer" and labels_of(run).tokenizer is not None:
            return run.labels.tokenizer
        if name == "tokens" and (tokens := naming_near(run, call).tokens()):
            return tokens
        if name == "altered" and run.altered is not None:
            return run.altered
        raise Absent({"altered": "there has been no whatif", "attention": "this is no call"}.get(name, "none is known"))

    def _at(self, pattern: str, n: int = -1) -> OtherCall:
        run, latest = self._run, find_call(self._run, pattern)
        calls = [each for each in matching_calls(run, pattern) if each.step == latest.step] or [latest]
        if not -len(calls) <= n < len(calls):
            raise Refusal(f"{pattern} has {len(calls)} calls, so there is no call {n}")
        return OtherCall(Names(run, self._tensors, Place.of(run, calls[n], None), self._notes), calls[n].title)

    def _with_caches(self, call: Call) -> tuple[Any, dict[str, Any], Any]:
        """A call's record has only the type of a key-value cache, but the variables of its `forward` have it all."""
        lines, kwargs, result = self._run.recording.lines, dict(call.kwargs or {}), call.result
        forward = lines.forward_of(call.id)
        given = forward.variables if forward else {}
        kwargs |= {
            key: given[key] for key, part in kwargs.items() if isinstance(part, Opaque) and values_in(given.get(key))
        }
        returned = lines.visits[forward.visits[-1]].changes.get(RETURNED) if forward and forward.visits else None
        if isinstance(result, dict) and isinstance(returned, dict):
            lacking = [key for key, part in result.items() if isinstance(part, Opaque) and values_in(returned.get(key))]
            result = type(result)(result | {key: returned[key] for key in lacking})
        return call.args, kwargs, result

    def _thawed(self, item: Any) -> Any:
        return thaw(item, self._tensors.tensor_of, keeps_opaque=True)

    def _of_call(self, name: str, call: Call) -> Any:
        recording, active, tensor_of = self._run.recording, self._place.active, self._tensors.tensor_of
        if name == "name":
            return call.path
        if name == "module":
            recorded = self._run.engine.recorder.callable_of(recording.module_call(call))
            return self._live_module(name, active.module if active and active.module is not None else recorded)
        if name in ("grad_out", "grad_in"):
            found = named_gradients(recording, call, name)
            return tensor_of(found[0][1]) if found else None
        if name == "out":
            if not self._place.returned:
                raise Absent(f"{call.title} has not returned")
            return (
                self._as_recorded(active.output, call.outputs()) if active else self._thawed(self._with_caches(call)[2])
            )
        if active:
            args, kwargs = self._as_recorded((active.args, active.kwargs), call.inputs())
        else:
            args, kwargs = self._thawed(self._with_caches(call)[:2])
        if name != "x":
            return args if name == "args" else kwargs
        if not (tensors := tensors_in((args, kwargs))):
            raise Absent(f"{call.title} has no tensor input")
        return tensors[0]

    def _as_recorded(self, objects: Any, recorded: list[Value]) -> Any:
        """The program's own objects, but with a recorded copy of any tensor that has been overwritten."""
        tensors = tensors_in(objects)
        then = {id(tensor): value for tensor, value in zip(tensors, recorded)} if len(tensors) == len(recorded) else {}
        current = self._run.engine.recorder.tracker.current

        def choose(tensor: Tensor) -> Tensor:
            value = then.get(id(tensor))
            return tensor if value is None or current(tensor) is value else self._tensors.tensor_of(value)

        return rebuild(objects, choose)

    def _present(self, thing: Any) -> Any:
        if thing is None:
            raise Absent(
                "it needs a live program, and this is a recording" if self._run.saved else "there is none here"
            )
        return thing

    def _live_module(self, name: str, module: Any) -> Any:
        engine, call = self._run.engine, self._place.call
        if module is not None and call is not None and call.done and call.id < engine.last_update:
            self._notes.append(
                f"{name} has its weights of now (step {engine.loop.step}), not those that this call used "
                f"in step {call.step}"
            )
        return self._present(module)

    def _loss(self) -> Any:
        run, place = self._run, self._place
        if run.opened and run.opened.loss:
            return run.opened.loss()
        if run.saved and "loss" in run.saved.extras:
            return self._tensors.tensor_of(run.saved.extras["loss"])
        passes = [each for each in run.recording.passes if each.loss and not each.adhoc]
        own = [each for each in passes if run.recording.step_of(each) == place.step]
        if own:
            return self._tensors.tensor_of(own[-1].loss)
        # Inside the model, a variable of that name is of this step. Anywhere else, it may be the last step's.
        roots = run.engine.main_stack[:1]
        has_own = place.frame and roots and place.frame is not roots[0].frame and "loss" in place.frame.f_locals
        if place.is_condition and not has_own and not run.recording.has_pass_in(place.step):
            raise LossPending("this step has no loss yet")
        if passes and not place.is_condition:
            step = run.recording.step_of(passes[-1])
            self._notes.append(f"loss is that of step {step}; step {place.step} has none")
            return self._tensors.tensor_of(passes[-1].loss)
        if not has_own and "loss" in place.variables(run):
            self._notes.append(f"loss is your own variable, and may be from before step {place.step}")
        raise Absent("it is computed when backward begins")

    def _gradient(self, tensor: Tensor) -> Tensor | None:
        gradient = gradient_of(self._run.recording, self._tensors.value_of(tensor))
        return self._tensors.tensor_of(gradient) if gradient else None
