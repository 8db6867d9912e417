"""The loader of plain functions: the op that they amount to, and its backends."""

import functools
from collections.abc import Callable
from typing import Any

from attrs import frozen

from opbench.authoring.case import Case
from opbench.authoring.op import Build, Implementation, Op
from opbench.model.codec import from_data
from opbench.model.functions import KERNEL, REFERENCE, FunctionSpec
from opbench.model.source import Source
from opbench.worker.devices.triton_interpreter import is_interpreting_triton
from opbench.worker.functions import triton_kernels
from opbench.worker.functions.bundle import Bundle
from opbench.worker.functions.inputs import drawn_inputs, varied_inputs, varied_weights, vary_fresh_weights
from opbench.worker.functions.named import named_bundle
from opbench.worker.functions.payload import load_payload
from opbench.worker.registry import ReferenceBuild

_NAMES = "*names"
"""The input that lists the inputs, which tells them from the keywords of a configuration."""


@frozen
class _WatchedReference(ReferenceBuild):
    """The reference as a backend, called as its rivals are: it costs the same, and may be interpreted too."""

    build: Build

    def __call__(self, case: Case) -> Callable[..., Any]:
        return self.build(case)


def load(source: Source) -> list[Op | Implementation]:
    """The op and its backends. The user's code is loaded only once a job needs it."""
    spec = from_data(source.args, FunctionSpec)
    # A payload's tensors must not stay for as long as the registry does, so `load_payload` holds them.
    bundle = (
        functools.partial(load_payload, source.payload)
        if source.payload
        else functools.cache(functools.partial(named_bundle, spec, source.files))
    )
    op = Op(
        name=spec.name,
        inputs=lambda case: op_inputs(bundle(), spec, case),
        reference=lambda **inputs: _reference(bundle(), spec)(inputs, {}),
        params=spec.params,
        dtypes=spec.dtypes,
        axis=spec.axis,
        differentiable=spec.differentiable,
        mutates=spec.mutates,
    )
    backends = [
        Implementation(
            op=spec.name,
            backend=name,
            build=functools.partial(_build, bundle, spec, name),
            limits=spec.limits if name == KERNEL else {},
        )
        for name in (KERNEL, *spec.rivals)
    ]
    assert op.reference is not None
    baseline = _WatchedReference(op.reference, functools.partial(_build, bundle, spec, REFERENCE))
    return [op, Implementation(op=spec.name, backend=REFERENCE, build=baseline), *backends]


def op_inputs(bundle: Bundle, spec: FunctionSpec, case: Case) -> dict[str, Any]:
    """One input set of a case."""
    make = functools.partial(bundle.inputs, spec, case)
    inputs = drawn_inputs(make, case) if bundle.make else varied_inputs(make(), case)
    vary_fresh_weights(inputs, spec.mutates, case)
    inputs = inputs | varied_weights(bundle.shared_weights(), case) | bundle.buffers(spec.mutates, case.device)
    # Another case may have arguments that this one lacks.
    inputs |= {name: None for name in (*spec.differentiable, *spec.mutates) if name not in inputs}
    return inputs | {_NAMES: frozenset([*inputs, _NAMES])}


def _reference(bundle: Bundle, spec: FunctionSpec) -> Callable[..., Any]:
    if REFERENCE not in bundle.built:
        bundle.built[REFERENCE] = bundle.backend(REFERENCE, spec.mutates)
    triton_kernels.let_go()
    return bundle.built[REFERENCE]


def _build(load_bundle: Callable[[], Bundle], spec: FunctionSpec, name: str, case: Case) -> Callable[..., Any]:
    bundle = load_bundle()
    function, autotuner, is_interpreting = (
        bundle.backend(name, spec.mutates),
        bundle.autotuner,
        is_interpreting_triton(),
    )

    def call(**inputs: Any) -> Any:
        names = inputs[_NAMES]
        config = {key: inputs[key] for key in inputs.keys() - names} if len(inputs) > len(names) else {}
        if is_interpreting:
            triton_kernels.note_launches_in(case)
        if autotuner is None or not config:
            triton_kernels.let_go()
            return function(inputs, config)
        triton_kernels.hold_to(autotuner, config)
        return function(inputs, {})

    return call
