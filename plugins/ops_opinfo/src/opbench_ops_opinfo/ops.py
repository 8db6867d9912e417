"""An op for each of torch's records. A case is one dtype, and a call runs several of the record's samples."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import evolve

from opbench import BadCase, Case, Check, Implementation, Op, Trial
from opbench.sdk import HAZARDS, copy_tensors, torch_dtype
from opbench_ops_opinfo import database, drawing
from opbench_ops_opinfo.backend import OnDevice
from opbench_ops_opinfo.database import OpInfo
from opbench_ops_opinfo.sample import Sample

DATASET = "opinfo"

_STANDARD_DTYPES = ("fp32", "fp16", "bf16", "int64", "bool")
_DTYPES = (*_STANDARD_DTYPES, "int32", "complex64", "fp64", "complex128", "int16", "int8", "uint8")
_ALL_SAMPLES = 10_000
# A name that starts with * is left out of messages.
_VARIABLES, _CONSTANTS = "*variables", "*constants"
_RULED_OUT = tuple(dict.fromkeys(hazard.kind for hazard in HAZARDS.values()))
"""A sample is valid only as torch makes it. torch's samples bring their own empty, gapped and broadcast cases."""


def ops_and_backends() -> Iterator[Op | Implementation]:
    """The ops that the host can run in some dtype, each with its `torch` backend."""
    for info in database.op_infos():
        if dtypes := [name for name in _DTYPES if torch_dtype(name) in info.supported_dtypes("cpu")]:
            yield (op := _op(info, dtypes))
            yield Implementation(op=op.name, backend="torch", build=OnDevice)


def _op(info: OpInfo, dtypes: Sequence[str]) -> Op:
    return Op(
        name=f"{DATASET}::{info.full_name}",
        description=f"{info.name} on torch's own samples",
        datasets=(DATASET,),
        params={"samples": 8, "sample": None},
        added_params=("sample",),
        resolve=_resolve,
        dtypes=dtypes,
        presets={
            "standard": {"dtype": [name for name in dtypes if name in _STANDARD_DTYPES] or dtypes[:1]},
            "full": {"dtype": list(dtypes), "samples": _ALL_SAMPLES},
        },
        inputs=functools.partial(_inputs, info),
        reference=_reference,
        host_truth=True,
        both_passes=True,
        check=_check,
        differentiable=(_VARIABLES,) if info.supports_autograd else (),
        input_sets=("plain",),
        ruled_out=_RULED_OUT,
        install_hints={"flaggems": "pip install flag-gems, and opbench with its `cuda` extra"},
    )


def _resolve(params: dict[str, Any]) -> dict[str, Any]:
    if params["samples"] < 1:
        raise BadCase("samples must be at least 1")
    if params["sample"] is not None and (type(params["sample"]) is not int or params["sample"] < 0):
        raise BadCase(f"sample is the number of one sample, from 0, not {params['sample']!r}")
    return params


def _inputs(info: OpInfo, case: Case) -> dict[str, Any]:
    with database.quietly(), torch.set_grad_enabled(case.mode != "fwd"):
        samples, tensors = drawing.draw(info, case)
        moved = copy_tensors(tensors, device=case.device)
    return {
        "samples": tuple(samples),
        # Widened with the other tensors, and so tells the reference to be wide, even in a sample that has no floats.
        "precision": torch.empty(0, dtype=torch.float32),
        _VARIABLES: {name: moved[name] for name, tensor in tensors.items() if tensor.requires_grad},
        _CONSTANTS: {name: moved[name] for name, tensor in tensors.items() if not tensor.requires_grad},
    }


def _reference(*, samples: Sequence[Sample], precision: torch.Tensor, **groups: Any) -> dict[str, Any]:
    tensors = {name: tensor for group in groups.values() for name, tensor in group.items()}
    with database.quietly():
        if precision.dtype == torch.float64:
            return {sample.name: sample.truth(tensors) for sample in samples}
        return {sample.name: sample.run(tensors, precision.device) for sample in samples}


def _check(trial: Trial) -> Check:
    """The usual check, with the wrong sample's arguments in its message."""
    check, samples = trial.default_check(), trial.inputs["samples"]
    if check.passed:
        return evolve(check, flags=(*check.flags, "form_only")) if any(each.form_only for each in samples) else check
    named = re.search(r"sample\d+", check.output or "")
    sample = next((each for each in samples if named and each.name == named[0]), None)
    return evolve(check, reason=f"{check.reason}; in {sample}") if sample else check
