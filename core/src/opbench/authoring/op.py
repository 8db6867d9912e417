"""What a plugin declares: operators and their implementations."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from opbench.model.dtypes import dtype_name

if TYPE_CHECKING:
    from opbench.authoring.case import Case
    from opbench.authoring.checks import Trial
    from opbench.model.published import PublishedVerdict
    from opbench.model.result import Check, Work

Template = Mapping[str, Any]
"""Keys and values that stand for cases: each list is an axis of a Cartesian product."""

Match = tuple[Mapping[str, Any], Mapping[str, Any]]
"""The case that a model's call amounts to, and the op's inputs in it."""

Build = Callable[["Case"], Callable[..., Any]]

INPUT_SETS = ("plain", "small", "spike")


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _dtype_names(dtypes: str | Iterable[object]) -> tuple[str, ...]:
    return tuple(map(dtype_name, [dtypes] if isinstance(dtypes, str) else dtypes))


def _importing_on_use(build: Build | str) -> Build:
    return (lambda case: pkgutil.resolve_name(build)(case)) if isinstance(build, str) else build


@frozen(kw_only=True, eq=False)
class Op:
    """An operator: its parameters, its inputs and its mathematics. See docs/reference/plugins.md.

    Args:
        name: Its name in commands and rows.
        inputs: Makes the arguments, by name. Every callable of the op gets them as keywords.
        reference: The plain mathematics. With neither this, `truth` nor `check`, results go unchecked.
        params: Parameters and their defaults. A default's type is the parameter's; `None` takes any.
        dtypes: The first is the default. An op with none has no `dtype` in its cases.
        description: One line for `opbench list`.
        signatures: How a candidate's function is declared: for each value of a parameter `overload`, or under
            `default`.
        work: The counts: those of the forward pass, unless it reads `case.mode`. By default they are counted from
            the reference.
        resolve: Returns the parameters with derived defaults filled in, or raises `BadCase`.
        choices: The only values that a parameter takes; text matches in any letter case.
        signed: Integer parameters that may be negative although their default is positive.
        added_params: Parameters newer than the op, stored only off their default so that old baselines match.
        features: What only some backends can do, by name, each with a test of whether a case needs it. A backend that
            does not list one is `unsupported` for those cases, so an op can grow without breaking its backends.
        presets: Named sweeps, each a template of keys or a list of them.
        axis: The parameter that `seqlen` sets and that charts follow.
        aliases: Other names by which it may be asked for.
        key_aliases: Other tools' names for the parameters, each mapped to ours.
        ignored_keys: Other tools' keys that have no effect here; they are accepted with a note.
        datasets: The datasets that select the op. An op in any stays out of a bare `opbench run`.
        matches: For `opbench capture`: torch functions, each with a function of the same arguments that recognises the
            op.
        baseline: The backend that speedups are over. Where it cannot run, `torch` is.
        install_hints: How to get each backend that the op knows of but does not bring.
        differentiable: The inputs that the backward pass gives gradients for.
        mutates: Inputs changed in place: restored before each call, and checked.
        outputs: Write-only buffers among the inputs: poisoned before a check, and checked.
        scratch: Inputs that a call may overwrite, and that are never checked.
        restore_scratch: True to restore `scratch` before each call, for a kernel that reads it first.
        truth: Stands in for `reference` on float64 copies. Any tensor it returns may be an `Expected`.
        host_truth: True to compute the truth on the host on every platform, where the device's own torch is judged.
        both_passes: True to run `bwd` as well as `fwd` where a run names no mode.
        check: Stands in for the default comparison.
        published_rule: A problem set's own comparison, whose verdict goes into the row's `published`. It takes the
            case, a call's results, and those of the reference at the case's own dtype, both by name.
        input_sets: The sets of inputs that results are checked on. The first is also the one timed.
        hazards: Its own hazards by name. Each takes the case and its ordinary inputs, and gives harder inputs, or
            `None` if the case has none.
        ruled_out: The hazards, or kinds of them, whose inputs the op does not allow.
        fixed_inputs: True where a contract fixes the inputs' sizes, layout and values, so that failing on others is
            only a limit.
        variants: The parameters for each of whose values hazards are tried. By default, all but numbers and
            shapes.
    """

    name: str
    inputs: Callable[[Case], Mapping[str, Any]]
    reference: Callable[..., Any] | None = None
    params: Mapping[str, Any] = field(factory=dict)
    dtypes: tuple[str, ...] = field(default=("fp32",), converter=_dtype_names)
    description: str = ""
    signatures: Mapping[str, str] = field(factory=dict)
    work: Callable[[Case, dict[str, Any]], Work] | None = None

    resolve: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None
    choices: Mapping[str, Sequence[Any]] = field(factory=dict)
    signed: tuple[str, ...] = field(default=(), converter=_names)
    added_params: tuple[str, ...] = field(default=(), converter=_names)
    features: Mapping[str, Callable[[Case], object]] = field(factory=dict)
    presets: Mapping[str, Template | Sequence[Template]] = field(factory=dict)
    axis: str | None = None
    aliases: tuple[str, ...] = field(default=(), converter=_names)
    key_aliases: Mapping[str, str] = field(factory=dict)
    ignored_keys: tuple[str, ...] = field(default=(), converter=_names)
    datasets: tuple[str, ...] = field(default=(), converter=_names)
    matches: Mapping[Callable[..., Any], Callable[..., Match | None]] = field(factory=dict)

    baseline: str = "torch"
    install_hints: Mapping[str, str] = field(factory=dict)

    differentiable: tuple[str, ...] = field(default=(), converter=_names)
    mutates: tuple[str, ...] = field(default=(), converter=_names)
    outputs: tuple[str, ...] = field(default=(), converter=_names)
    scratch: tuple[str, ...] = field(default=(), converter=_names)
    restore_scratch: bool = False
    truth: Callable[[Case, dict[str, Any]], Any] | None = None
    host_truth: bool = False
    both_passes: bool = False
    check: Callable[[Trial], Check] | None = None
    published_rule: Callable[[Case, dict[str, Any], dict[str, Any]], PublishedVerdict | None] | None = None
    input_sets: tuple[str, ...] = field(default=INPUT_SETS, converter=_names)

    hazards: Mapping[str, Callable[[Case, dict[str, Any]], Mapping[str, Any] | None]] = field(factory=dict)
    ruled_out: tuple[str, ...] = field(default=(), converter=_names)
    fixed_inputs: bool = False
    variants: tuple[str, ...] | None = None

    @property
    def checkable(self) -> bool:
        """Whether it has anything to check results against."""
        return any(part is not None for part in (self.reference, self.truth, self.check))


@frozen(kw_only=True, eq=False)
class Implementation:
    """One backend's way to compute an op. See docs/reference/plugins.md.

    Args:
        op: The name of the op.
        backend: Its name for `--backend`.
        build: Does what is not timed and returns the callable, or raises `Unsupported`. As the text `module:function`,
            it is imported only when a job needs it.
        platforms: The names of the platforms it runs on; empty for any.
        platform_hint: Added to the reason when it is asked for on another platform.
        missing: What must be installed before it can run here, and how. Its rows are `unsupported` for this reason,
            and `opbench doctor` gives it.
        supports: Its passes, dtypes and limits in a line, for `opbench list` and the support matrix.
        features: The names of the op's `features` that it has.
        prepare: Untimed: takes the inputs as keywords and returns the arguments of the callable.
        reset: Untimed: clears state before each call.
        limits: The hazards, or kinds of them, that it is known not to withstand, each with why, or a function
            that gives them for a case. They are not tried, and rows show them.
        outside_contract: Those that its calling convention excludes. They are tried, and failing one is only a limit.
        by_default: False for a backend that runs only when named.
        interpreted: True where times would mean nothing: results are checked and not timed.
        candidate: Tells apart several implementations under one backend name, such as files being scored.
        space: Keywords of the callable with lists of values, or several such mappings, for `opbench run --tune`.
    """

    op: str
    backend: str
    build: Build = field(converter=_importing_on_use)
    platforms: tuple[str, ...] = field(default=(), converter=_names)
    platform_hint: str = ""
    missing: str = ""
    supports: str = ""
    features: tuple[str, ...] = field(default=(), converter=_names)
    prepare: Callable[..., Mapping[str, Any]] | None = None
    reset: Callable[[], object] | None = None
    limits: Mapping[str, str] | Callable[[Case], Mapping[str, str]] = field(factory=dict)
    outside_contract: tuple[str, ...] = field(default=(), converter=_names)
    by_default: bool = True
    interpreted: bool = False
    candidate: str | None = None
    space: Template | Sequence[Template] | None = None
