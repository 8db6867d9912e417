"""A model's step as text: before and after, what was swapped, and where the time went."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from opbench.model.parameters import format_case
from opbench.model.run import Run
from opbench.model.step import Account, ModelStep, Share, Swap
from opbench.reports.table import Table
from opbench.reports.text import format_time, one_line

_MOST_LINES = 12
_LONGEST_NAME = 70
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def steps_in_runs(runs: Iterable[Run]) -> dict[str, ModelStep]:
    """The steps of those runs that `opbench optimize` made, by name."""
    return {f"{run.step.model} ({run.path})": run.step for run in runs if run.step}


def step_tables(steps: Mapping[str, ModelStep]) -> dict[str, Table]:
    """The tables `steps`, `swaps`, `time_by_op` and `time_by_module`. A lone step is named only in the first."""
    named = {name if len(steps) > 1 else "": step for name, step in steps.items()}
    figures = ("before", "after", "speedup", "device busy", "idle", "has a case", "memory before", "memory after")
    lines = [[name, *_step_line(step)] for name, step in steps.items()]
    swaps = [[name, *_swap_line(swap)] for name, step in named.items() for swap in (*step.swaps, *step.left_out)]
    header = ("step of", "op", "backend", "mode", "case", "modules", "saved alone", "verdict")
    return {
        "steps": Table(("step of", *figures, "bound by"), lines, figures, title="Steps, by the clock"),
        "swaps": Table(header, swaps, ("modules", "saved alone"), title="Swaps"),
        **time_tables({name: step.account for name, step in named.items()}),
    }


def time_tables(accounts: Mapping[str, Account]) -> dict[str, Table]:
    """The tables `time_by_op` and `time_by_module`, in which numbered layers are summed."""
    return {
        "time_by_op": _time_table(accounts, "op", lambda share: share.op),
        "time_by_module": _time_table(
            accounts, "module", lambda share: _LAYER_NUMBER.sub("*", share.module) or "(in no submodule)"
        ),
    }


def account_summary(account: Account) -> str:
    """The totals of an account in a sentence or two."""
    said = f"{account.device} was busy for {format_time(account.busy_us)}, of which {account.coverage:.1%} has a case."
    if account.idle_share is None:
        return f"{said} That run was intercepted, so for warm times and the idle share give SCRIPT:FUNCTION."
    clock = f"The step takes {format_time(account.clock_us)} by the clock, {account.idle_share:.0%} of it idle"
    return f"{said} {clock}: it is bound by the {_bound(account)}."


def _bound(account: Account) -> str:
    return "host" if account.host_bound else "kernels" if account.device == "cpu" else "device"


def _step_line(step: ModelStep) -> list[str]:
    account, peaks = step.account, (step.peak_bytes_before, step.peak_bytes_after)
    return [
        format_time(1000 * step.before_ms),
        format_time(1000 * step.after_ms),
        _speedup(step),
        format_time(account.busy_us),
        f"{account.idle_share or 0:.0%}",
        f"{account.coverage:.1%}",
        *("" if peak is None else f"{peak / 2**30:.2f} GiB" for peak in peaks),
        _bound(account),
    ]


def _speedup(step: ModelStep) -> str:
    if any(swap.keeps_memory for swap in step.swaps):
        least, here = f"{step.least_speedup:.2f}×", f"{step.speedup:.2f}×"
        return f"{least} or more" + f"; {here} in this process" * (here != least)
    return f"{step.speedup:.2f}×" if step.swaps else "nothing helps"


def _swap_line(swap: Swap) -> list[str]:
    saved = "" if swap.reason or swap.saved_us is None else format_time(swap.saved_us)
    in_use = "in use; another process may have more page faults to spare, or none" if swap.keeps_memory else "in use"
    verdict = f"left out: {one_line(swap.reason, 2 * _LONGEST_NAME)}" if swap.reason else in_use
    return [swap.op, swap.backend, swap.mode, format_case(swap.case), f"{len(swap.modules):,}", saved, verdict]


def _time_table(accounts: Mapping[str, Account], what: str, name_of: Callable[[Share], str]) -> Table:
    figures = ("forward", "backward", "share", "without a case")
    lines = []
    for step, account in accounts.items():
        parts: dict[str, list[Share]] = defaultdict(list)
        for share in account.shares:
            parts[name_of(share)].append(share)
        ordered = sorted(parts.items(), key=lambda part: -_total(part[1]))
        if rest := ordered[_MOST_LINES:]:
            ordered[_MOST_LINES:] = [(f"{len(rest):,} more", [share for _, shares in rest for share in shares])]
        for name, shares in ordered:
            lines.append([step, one_line(name, _LONGEST_NAME), *_times(shares, _total(account.shares) or 1)])
    return Table(("step of", what, *figures), lines, figures, title=f"Device time by {what}")


def _times(shares: Sequence[Share], whole: float) -> list[str]:
    passes = [_total(share for share in shares if share.mode == mode) for mode in ("fwd", "bwd")]
    lacking = _total(share for share in shares if not share.has_case)
    forward, backward, without = (format_time(time) if time else "" for time in (*passes, lacking))
    return [forward, backward, f"{sum(passes) / whole:.1%}", without]


def _total(shares: Iterable[Share]) -> float:
    return sum(share.time_us for share in shares)
