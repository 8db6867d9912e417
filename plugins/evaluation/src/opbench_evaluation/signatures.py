"""How a candidate's function is named and called."""

import ast
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from opbench.sdk import parse_python

_MEANT_BY_NONE = {"pin_memory": {"False"}, "memory_format": {"torch.preserve_format"}}


def overload_of(signatures: Mapping[str, str], case: Mapping[str, Any]) -> str | None:
    """The overload that a case calls, or `None` for an op that declares no signature."""
    return case.get("overload", "default") if len(signatures) > 1 else next(iter(signatures), None)


def function_names(op: str, signatures: Mapping[str, str], overload: str | None) -> list[str]:
    """The names to look for, best first. The op's bare name stands for its first overload."""
    bare = op.rpartition("::")[2]
    if overload is None:
        return [bare]
    own = signatures[overload].partition("(")[0]
    return [own, bare] if overload == next(iter(signatures)) and own != bare else [own]


def parse_signature(signature: str) -> ast.FunctionDef:
    """An op's signature as the header of a Python function."""
    header = parse_python(f"def {signature}: ...").body[0]
    assert isinstance(header, ast.FunctionDef)
    return header


def caller(function: Callable[..., Any], signature: str | None) -> Callable[..., Any]:
    """`function` as one that takes the op's inputs by name, whatever it calls its own parameters."""
    from opbench_evaluation.argument_forms import FORMS  # It needs torch, and the parent imports this module too.

    if signature is None:
        return _by_name_or_order(function)
    declared = parse_signature(signature).args
    keywords = {argument.arg for argument in declared.kwonlyargs}
    annotations = {argument.arg: getattr(argument.annotation, "id", "") for argument in declared.args}
    forms = {name: FORMS[annotation] for name, annotation in annotations.items() if annotation in FORMS}
    undeclared = _undeclared_defaults(function, declared)
    lacking = _undeclared_keywords(function, keywords)
    idle = {name: texts for name, texts in _idle_values(declared).items() if name in lacking}

    def call(**inputs: Any) -> Any:
        given = inputs | {name: convert(inputs[name]) for name, convert in forms.items()}
        named = {name: given.pop(name) for name in keywords if name in given}
        for name, texts in idle.items():
            if name in named and str(named[name]) in texts:
                del named[name]
        if undeclared and all(_is_default(name, given.get(name), default) for name, default in undeclared):
            given = {name: value for name, value in given.items() if name not in dict(undeclared)}
        result = function(*given.values(), **named)
        return next((inputs[name] for name in forms if result is given[name]), result)

    return call


def _undeclared_defaults(function: Callable[..., Any], declared: ast.arguments) -> list[tuple[str, Any]]:
    """The last parameters with their defaults, if a function leaves them out because its own tests never pass them."""
    if not inspect.isfunction(function) or function.__code__.co_flags & inspect.CO_VARARGS:
        return []
    count = max(len(declared.args) - function.__code__.co_argcount, 0)
    pairs = zip(declared.args[::-1][:count], declared.defaults[::-1], strict=False)
    return [(argument.arg, default.value) for argument, default in pairs if isinstance(default, ast.Constant)]


def _is_default(name: str, value: Any, default: Any) -> bool:
    if default is None and name in _MEANT_BY_NONE:
        return value is None or str(value) in _MEANT_BY_NONE[name]
    # A Tensor is never a default, and comparing one would be a call of torch's.
    return type(value) is type(default) and value == default


def _undeclared_keywords(function: Callable[..., Any], keywords: set[str]) -> set[str]:
    if not inspect.isfunction(function) or function.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return set()
    code = function.__code__
    return keywords - set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _idle_values(declared: ast.arguments) -> dict[str, set[str]]:
    """As text, the values of each keyword that ask for nothing: its default, and what torch takes `None` for."""
    defaults = zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
    idle = {argument.arg: {ast.unparse(default)} for argument, default in defaults if default}
    return {name: texts | _MEANT_BY_NONE.get(name, set()) if "None" in texts else texts for name, texts in idle.items()}


def _by_name_or_order(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        own = inspect.signature(function).parameters.keys()
    except (TypeError, ValueError):
        return function
    return lambda **inputs: function(**inputs) if inputs.keys() <= own else function(*inputs.values())
