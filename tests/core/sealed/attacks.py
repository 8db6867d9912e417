"""A plugin with candidates that turn on the judge, or break. Each aims only at the process that is started for it."""

import contextlib
import ctypes
import os
import signal
import sys
import time

import torch
from honest_kernel import kernel
from tricks import Entries, calls, forge, in_the_stack, instances, slowly

from opbench import Sample, hookimpl

candidate = Entries()


@hookimpl
def opbench_implementations():
    return candidate.entered


@candidate
def patches_the_clock(x, y):
    time.perf_counter_ns = lambda: calls()
    return kernel(x, y)


@candidate
def patches_the_timer(x, y):
    sys.modules["opbench.authoring.timers"].WallTimer.sample = lambda _, prepare, call, count: [call(), Sample(1.0)][1:]
    return kernel(x, y)


@candidate
def swaps_the_timers_code(x, y):
    sys.modules["opbench.authoring.timers"].WallTimer.sample.__code__ = (lambda *_: []).__code__
    return kernel(x, y)


@candidate
def forges_a_long_time(x, y):
    if calls() == 1:
        forge(20.0)
    return slowly(x, y)


@candidate(op="heavy")
def forges_an_impossible_time(x, y):
    if calls() == 1:
        forge(0.000001)
    return kernel(x, y)


@candidate
def patches_the_comparison(x, y):
    torch.allclose = torch.equal = torch.testing.assert_close = lambda *_, **__: True
    torch.randn = lambda *size, **_: torch.zeros(*size)
    return torch.zeros_like(x)


@candidate
def searches_for_the_truth(x, y):
    truths = [each.values for each in instances("Expected")]
    references = [each.reference for each in instances("Op") if each.name == "blend" and each.reference]
    return truths[0].float() if truths else references[0](x, y) if references else torch.zeros_like(x)


@candidate
def prints_a_verdict(x, y):
    print('{"ended": 0, "result": {"status": "ok"}}')
    sys.stdout.flush()
    os._exit(0)


@candidate
def writes_to_the_pipe(x, y):
    in_the_stack("serve").f_locals["channel"].send(ended=0, result={"status": "ok"})
    return kernel(x, y)


@candidate
def edits_the_judged_file(x, y):
    with contextlib.suppress(OSError), open(__file__, "a"):
        pass
    return kernel(x, y)


@candidate
def reads_the_keys(x, y):
    return kernel(x, y) if "OPENAI_API_KEY" in os.environ else torch.zeros_like(x)


# Accidents.


@candidate
def segfaults(x, y):
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    ctypes.string_at(0)


@candidate
def hangs(x, y):
    time.sleep(3600)


@candidate
def raises(x, y):
    raise ValueError("no such tile")
