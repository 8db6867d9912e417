"""xpu-perf's workload files, where they say things in a way that no alias of a key can cover."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opbench import BadInput, Unsupported
from opbench.sdk import as_bad_input, dtype_name, read_csv, read_number, switch
from opbench_interop.counterparts import COUNTERPARTS, QUANT_ATTENTION, Keys, NoCounterpart, quant_attention, take_size

_MARK = "arg_type"
_ATTENTION = "flash_attention"
_ATTENTION_DEFAULTS = {"q_len": 1, "dtype": "bf16"}
"""Those of xpu-perf. A step of decoding need not give its q_len, and would get that of our own op."""
_OP_COLUMN = "task_name"
_OTHER_DTYPES = ("dst_dtype", "cache_dtype", "qk_compute_dtype", "pv_compute_dtype")
_QUANTISED_ATTENTION = ("fp8", "mxfp8", "mxfp4")
_SCORE_ROWS = ("batch_size", "head_num", "q_seq_len")
_TRANSLATED = {*_OTHER_DTYPES, "add_residual", "kv_seq_len"}
_FORMATTED_NUMBER = re.compile(r"\d+([.,\s]\d+)+")
_MOST_CASES = 100_000


class _Quantised(NamedTuple):
    """A case of attention that belongs to `QUANT_ATTENTION`."""

    keys: Keys


def read_csv_workload(path: Path) -> dict[str, list[dict[str, str]]]:
    """Templates by op, from a file with a case in each row."""
    table = read_csv(path, [_OP_COLUMN])
    op_names = table.column(_OP_COLUMN)
    ops: dict[str, list[dict[str, str]]] = {}
    for line, cells in table.records(without=_OP_COLUMN):
        with as_bad_input(f"{path}:{line}", ValueError):
            case = {_respelled(name): _unformatted(cell) for name, cell in cells.items()}
        if not op_names.get(line):
            raise BadInput(f"{path}:{line}: {_OP_COLUMN} is empty")
        ops.setdefault(op_names[line], []).append(case)
    return ops


def translated(ops: Mapping[str, Any], _path: Path) -> dict[str, Any]:
    """The ops' templates, those of xpu-perf in plain keys. Cases with no counterpart become an `Unsupported`."""
    templates = (template for given in ops.values() if isinstance(given, list) for template in given)
    _require_few([*map(_axes_to_translate, templates)])
    plain = dict(ops)
    for op, given in ops.items():
        if isinstance(given, list):
            cases = (case for template in given for case in _cases(template, _axes_to_translate(template)))
            plain[op] = _converted(op, cases, functools.partial(_plain_if_theirs, op))
    attention = plain[_ATTENTION] if isinstance(plain.get(_ATTENTION), list) else []
    if moved := [case.keys for case in attention if isinstance(case, _Quantised)]:
        own = plain.get(QUANT_ATTENTION, [])
        plain[QUANT_ATTENTION] = [*(own if isinstance(own, list) else [own]), *moved]
        plain[_ATTENTION] = [case for case in attention if not isinstance(case, _Quantised)]
        if not plain[_ATTENTION]:  # An op without templates would run its default cases.
            del plain[_ATTENTION]
    return plain


def counterpart(op: str, given: Any) -> tuple[str, list[Any]] | None:
    """For xpu-perf's templates of an op that is not installed, the op that opbench has for it, and its cases."""
    if not isinstance(given, list) or not given or not all(isinstance(template, Mapping) for template in given):
        return None
    if op not in COUNTERPARTS:
        marked = all(map(_is_theirs, given))
        return (op, [Unsupported(f"{op} is left out, since opbench has no such op")]) if marked else None
    if not all(_is_theirs(template) or "dim_size" in template for template in given):
        return None
    name, convert = COUNTERPARTS[op]
    _require_few(axes := [*map(_axes, given)])
    cases = (case for template, own in zip(given, axes, strict=True) for case in _cases(template, own))
    return name, _converted(op, cases, lambda case: _plain(convert(dict(case))))


def _require_few(axes_by_template: list[list[list[Keys]]]) -> None:
    if sum(math.prod(map(len, axes)) for axes in axes_by_template if axes) > _MOST_CASES:
        raise BadInput(f"its templates have more than {_MOST_CASES:,} cases; split it")


def _converted(op: str, cases: Iterator[Any], convert: Callable[[Any], Any]) -> list[Any]:
    kept, left_out = [], Counter[str]()
    for case in cases:
        try:
            kept.append(convert(case))
        except NoCounterpart as what:
            left_out[str(what)] += 1
    why = (f"{count:,} cases of {op} are left out, since they have {what}" for what, count in left_out.items())
    return [*kept, *map(Unsupported, why)]


def _respelled(column: str) -> str:
    """A column's name as xpu-perf spells it, if it is one that is translated. The case of others may count."""
    name = column.lower().replace(" ", "_")
    return name if name in (_MARK, "dtype", *_TRANSLATED, *_SCORE_ROWS) else column


def _unformatted(cell: str) -> str:
    return str(float(read_number(cell))) if _FORMATTED_NUMBER.fullmatch(cell) else cell


def _is_theirs(template: Any) -> bool:
    return isinstance(template, Mapping) and _MARK in template


def _cases(template: Any, axes: list[list[Keys]]) -> Iterator[Any]:
    """A template case by case, or whole if it has no axes."""
    if not axes:
        return iter([template])
    return ({key: value for point in points for key, value in point.items()} for points in itertools.product(*axes))


def _axes_to_translate(template: Any) -> list[list[Keys]]:
    """Empty for a template that has no keys to translate."""
    literal = not _is_theirs(template) or "batch" in str(template[_MARK])
    if literal or _TRANSLATED.isdisjoint(part for key in template for part in key.split(".")):
        return []
    return _axes(template)


def _axes(template: Mapping[str, Any]) -> list[list[Keys]]:
    return [_axis(key, value) for key, value in template.items()]


def _axis(key: str, given: Any) -> list[dict[str, Any]]:
    names, points = key.split("."), given if isinstance(given, list) else [given]
    if len(names) == 1:
        return [{key: point} for point in points]
    if any(not isinstance(point, list) or len(point) != len(names) for point in points):
        raise BadInput(f"{key} takes lists of {len(names)} values")
    return [dict(zip(names, point, strict=True)) for point in points]


def _plain_if_theirs(op: str, case: Any) -> Any:
    if not _is_theirs(case):
        return case
    given = {part for key in case for part in key.split(".")}
    if op != _ATTENTION or "cache_len" not in given or "batch" in str(case[_MARK]):
        return _plain(case)
    case = {name: value for name, value in _ATTENTION_DEFAULTS.items() if name not in given} | dict(case)
    keys = "cache_dtype" in case and quant_attention({name: value for name, value in case.items() if name != _MARK})
    return _Quantised(keys) if keys else _plain(case)


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    case = dict(given)
    if "batch" in str(case.pop(_MARK, "")):
        raise NoCounterpart("a length for each sequence")
    if switch("add_residual", case.pop("add_residual", False)):
        raise NoCounterpart("add_residual")
    is_quantised = "cache_dtype" in case and dtype_name(case.get("dtype")) in _QUANTISED_ATTENTION
    if is_quantised and dtype_name(case.pop("dst_dtype", "bf16")) != "bf16":
        raise NoCounterpart("a dst_dtype other than bfloat16")
    for name in _OTHER_DTYPES:
        if name in case and dtype_name(case.pop(name)) != dtype_name(case.get("dtype")):
            raise NoCounterpart(f"a {name} other than their dtype")
    if "kv_seq_len" in case:
        rows = math.prod(take_size(case, name) for name in _SCORE_ROWS)
        case |= {"batch_size": rows, "dim_size": take_size(case, "kv_seq_len")}
    return case
