"""Worker side: a candidate file as an implementation, and an op's definition as text for a prompt."""

import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opbench import Case, Implementation, Loader, Op, OpbenchError, Source, hookimpl, sdk
from opbench_evaluation.code_files import LARGEST_CANDIDATE_BYTES, TOO_LARGE, read_code
from opbench_evaluation.records import BACKEND
from opbench_evaluation.signatures import caller, function_names, overload_of
from opbench_evaluation.their_calls import their_arguments, their_caller

_USUAL_IMPORTS = {"torch": "torch", "triton": "triton", "tl": "triton.language"}


def _load_candidate(source: Source) -> Iterator[Implementation]:
    """Runs none of the file: only `build` does, in a sealed process."""
    args = source.args

    def build(case: Case) -> Callable[..., Any]:
        if args["interpreted"]:
            sdk.interpret_triton()
        module = _imported(Path(source.files[0]), args["sha256"])
        overload = overload_of(args["signatures"], case)
        names = function_names(args["op"], args["signatures"], overload)
        for name in names:
            if callable(function := getattr(module, name, None)):
                signature = args["signatures"].get(overload)
                if signature and args.get("their_calls"):
                    return their_caller(args["op"], function, signature)
                return caller(function, signature)
        raise OpbenchError(f"the file defines no function {' or '.join(names)}")

    yield Implementation(
        op=args["op"], backend=BACKEND, candidate=args["candidate"], build=build, interpreted=args["interpreted"]
    )


def _imported(path: Path, sha256: str) -> ModuleType:
    """As KernelGenBench's loader does, it supplies the usual imports that a file leaves out."""
    if len(code := read_code(path)) > LARGEST_CANDIDATE_BYTES:
        raise OpbenchError(TOO_LARGE)
    if hashlib.sha256(code).hexdigest() != sha256:
        raise OpbenchError("the file has changed since the evaluation began")
    used = {alias: name for alias, name in _USUAL_IMPORTS.items() if re.search(rf"\b{alias}\.\w".encode(), code)}
    return sdk.import_file(path, code=code, initial={alias: import_module(name) for alias, name in used.items()})


def definitions(sources: list[Any], cases: dict[str, dict[str, Any]], their_calls: bool = False) -> dict[str, str]:
    """What a prompt says of each op's arguments and mathematics, at the given case."""
    known = sdk.registry(sdk.from_data(sources, list[Source]))
    return {name: _definition(known.op(name), params, their_calls) for name, params in cases.items()}


def _definition(op: Op, params: dict[str, Any], their_calls: bool) -> str:
    inputs = op.inputs(Case({**op.params, **params}))
    roles = dict.fromkeys(op.mutates, " (changed in place)") | dict.fromkeys(op.outputs, " (to be written)")
    parts = [f"For {sdk.format_case(params)} the arguments are:\n"]
    for name, value in (their_arguments(op.name, dict(inputs)) if their_calls else inputs).items():
        own = "" if value is inputs[name] else f", standing for the definition's {_described(inputs[name])}"
        parts.append(f"- `{name}`: {_described(value)}{own}{roles.get(name, '')}")
    if not op.signatures:
        parts.insert(0, f"Define this function:\n\n    def {op.name.rpartition('::')[2]}({', '.join(inputs)})\n")
    if reference := _source_of(op.reference):
        parts.append(f"\nThis is the mathematics, in torch:\n\n```python\n{reference}\n```")
    return "\n".join(parts)


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"tensor of {value.dtype}, shape {list(value.shape)}, strides {list(value.stride())}"
    return f"[{'; '.join(map(_described, value))}]" if isinstance(value, list | tuple) else repr(value)


def _source_of(function: Any) -> str | None:
    """Only a plain function's text says what it computes: a closure's depends on values that it does not show."""
    if not inspect.isfunction(function) or function.__closure__ or function.__name__ == "<lambda>":
        return None
    try:
        return textwrap.dedent(inspect.getsource(function)).strip()
    except OSError:
        return None


@hookimpl
def opbench_loaders() -> Iterator[Loader]:
    """Supplies the loader of candidate files."""
    yield Loader(name="candidate", load=_load_candidate)
