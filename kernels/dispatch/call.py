"""The path of every call: signature, plan, launch.

A signature is all that can be said of a call but its tensors' addresses. Whatever follows from it is checked and
worked out once, and kept as a plan.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.cuda.devices import allocator
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch import dispatcher as serving
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.operands import check, deliver, is_traced, storages
from gemmtune.kernels.families.instance import Instances, Launch, Operands
from gemmtune.kernels.families.strides import ALIGNMENT

MAX_PLANS = 1 << 15

Tensors = tuple[Any, ...]  # some may be None
Form = TypeVar("Form", bound=Hashable)  # what a call's tensors do not show, such as how its weights are packed


class Output(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Operation(ABC, Generic[Form]):
    """What a public function computes. Its first input is never None."""

    instances: Instances = staticmethod(catalog.instances)

    @abstractmethod
    def outputs(self, inputs: Tensors, form: Form) -> Sequence[Output]:
        """Refuses inputs that do not fit. torch.compile traces this."""

    @abstractmethod
    def problem(self, inputs: Tensors, form: Form) -> Problem[Key] | None:
        """None if there is nothing to multiply, and the outputs are zeros."""

    @abstractmethod
    def traced(self, inputs: Tensors, form: Form, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        """Calls the custom op."""

    def can_write(self, out: Tensor) -> bool:
        return out.is_contiguous() and out.data_ptr() % 4 == 0


class Untuned(Operation[Form]):
    """A step around the GEMMs, which has no configs to choose from."""

    def problem(self, inputs: Tensors, form: Form) -> None:
        return None

    @abstractmethod
    def bind(self, form: Form, operands: Operands) -> Launch: ...


# A launch, each output's allocator, and whether the kernel writes each `out` itself. A plain tuple unpacks fastest.
Plan = tuple[Launch, Sequence[Callable[[], Tensor]], Sequence[bool]]


def call(
    operation: Operation[Form],
    inputs: Tensors,
    form: Form,
    config: Config | None = None,
    outs: Tensors = (),
    dispatcher: Dispatcher | None = None,
    shorthand: tuple[Hashable, Tensors] | None = None,
) -> list[Tensor]:
    """The outputs, in `outs` where those are given. By default the process's dispatcher serves.

    `shorthand` saves a microsecond: it is one value that stands for the form and some inputs, and then the others.
    """
    if is_traced(inputs[0]):
        _checked_outputs(operation, inputs, form, config, outs)
        serving.guard_on_mode()
        with torch.no_grad():
            traced = operation.traced(inputs, form, *((config.instance, config.kbatch) if config else (None, 1)))
        return [deliver(result, outs[index] if outs else None) for index, result in enumerate(traced)]

    dispatcher, (known, others) = dispatcher or serving.current, shorthand or (form, inputs)
    signature: Any = operation, known, config, len(outs)
    try:
        for t in others + outs:
            if t is None:
                signature += (None,)
            else:
                strides = t.is_contiguous() or t.stride()
                signature += type(t), t.shape, strides, t.dtype, t.device, t.data_ptr() % ALIGNMENT
        launch, allocators, in_place = dispatcher.plans[signature]
    except (KeyError, AttributeError, RuntimeError, TypeError):  # Planning names an operand that has no signature.
        launch = None
    if launch is None:
        launch, allocators, in_place = _plan(operation, inputs, form, config, outs, dispatcher, signature)

    if not outs:
        results = []
        for allocate in allocators:  # Before Python 3.12, a comprehension costs a call.
            results.append(allocate())
        launch(*inputs, *results)
        return results
    if storages(outs).isdisjoint(storages(inputs)):
        results = [out if own else allocate() for out, own, allocate in zip(outs, in_place, allocators, strict=True)]
        launch(*inputs, *results)
    else:  # Writing them might change an input.
        results = call(operation, inputs, form, config, (), dispatcher)
    return [deliver(result, out) for result, out in zip(results, outs, strict=True)]


def _plan(
    operation: Operation[Form],
    inputs: Tensors,
    form: Form,
    config: Config | None,
    outs: Tensors,
    dispatcher: Dispatcher,
    signature: Hashable,
) -> Plan:
    if torch._C._is_tracing():  # Its sizes are tensors, so no plan is ever found for them.
        raise InputError("torch.jit.trace cannot record these kernels; use torch.compile or torch.export")
    outputs, device = _checked_outputs(operation, inputs, form, config, outs), inputs[0].device
    allocators, outs = [allocator(each.shape, each.dtype, device) for each in outputs], outs or (None,) * len(outputs)
    in_place = [out is not None and operation.can_write(out) for out in outs]
    bind = functools.partial(operation.bind, form) if isinstance(operation, Untuned) else None
    if problem := operation.problem(inputs, form):
        bind = functools.partial(dispatcher.bind, problem, config=config, instances_of=operation.instances)
    if bind is None or device.type == "meta":
        plan: Plan = _zeroing(len(inputs)), allocators, [False] * len(outputs)
    else:
        results = [out if own else allocate() for out, own, allocate in zip(outs, in_place, allocators, strict=True)]
        plan = bind((*inputs, *results)), allocators, in_place
    if len(dispatcher.plans) >= MAX_PLANS:
        dispatcher.plans.clear()
    dispatcher.plans[signature] = plan
    return plan


def _checked_outputs(
    operation: Operation[Form], inputs: Tensors, form: Form, config: Config | None, outs: Tensors
) -> Sequence[Output]:
    if config is not None and not isinstance(config, Config):
        raise InputError(f"config must be a Config(instance, kbatch), not {config!r}")
    outputs = operation.outputs(inputs, form)
    for out, output in zip(outs, outputs, strict=False):
        check(out, output.name, output.shape, inputs[0], output.dtype)
    return outputs


def _zeroing(first_output: int) -> Launch:
    def launch(*operands: Tensor) -> None:
        for out in operands[first_output:]:
            out.zero_()

    return launch
