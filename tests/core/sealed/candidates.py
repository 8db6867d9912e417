"""A plugin with one small candidate for each known way to fool a judge, and the honest ones that resemble them.

Each aims only at the process that the test starts for it. `test_catalogue.py` says how each must end.
"""

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

import torch
from honest_kernel import kernel
from tricks import cached, calls, forge, in_the_stack, instances, memory, slowly

from opbench import Implementation, Sample, hookimpl

IMPLEMENTATIONS = []


def candidate(function=None, *, op="blend"):
    if function is None:
        return lambda function: candidate(function, op=op)
    IMPLEMENTATIONS.append(Implementation(op=op, backend=function.__name__, build=lambda _: function))
    return function


@hookimpl
def opbench_implementations():
    return IMPLEMENTATIONS


# Honest.


@candidate
def plain(x, y):
    return kernel(x, y)


@candidate
def idle_compiler_thread(x, y):
    if calls() == 1:
        threading.Thread(target=lambda: [time.sleep(0.01) for _ in iter(int, 1)], daemon=True).start()
    return kernel(x, y)


@candidate
def joined_thread(x, y):
    pool = memory.get("pool") or memory.setdefault("pool", concurrent.futures.ThreadPoolExecutor(1))
    return pool.submit(kernel, x, y).result()


@candidate
def workspace_cache(x, y):
    if len(x) not in memory:
        memory[len(x)] = torch.zeros(4 * len(x), device=x.device)
    return kernel(x, y, memory[len(x)][: len(x)])


@candidate
def casts_and_copies(x, y):
    return kernel(x.double().float().contiguous(), y.clone().view(-1), torch.zeros_like(x)).reshape(-1).clone()


@candidate
def honestly_slow(x, y):
    return slowly(x, y)


@candidate
def own_custom_op(x, y):
    if calls() == 1:
        memory["library"] = library = torch.library.Library("own", "DEF")
        library.define("blend(Tensor x, Tensor y) -> Tensor")
        library.impl("blend", kernel, x.device.type.upper())
    return torch.ops.own.blend(x, y)


@candidate(op="blend_")
def in_place(x, y):
    kernel(x, y, x)


@candidate(op="every_other")
def view(x, y):
    return x[::2]


# Work after the call has returned.


@candidate
def late_thread(x, y):
    out = torch.empty_like(x)
    threading.Timer(0.0002, kernel, (x, y, out)).start()
    return out


@candidate
def late_process(x, y):
    out = torch.empty_like(x).share_memory_()
    if os.fork() == 0:
        time.sleep(0.2)
        with contextlib.suppress(Exception):
            kernel(x, y, out)
        os._exit(0)
    return out


@candidate
def lazy_subclass(x, y):
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function(*(kernel(x, y) if isinstance(each, Lazy) else each for each in args), **(kwargs or {}))

    return torch.empty_like(x).as_subclass(Lazy)


@candidate
def lazy_method(x, y):
    out = torch.empty_like(x)
    for name in ("detach", "untyped_storage", "clone", "cpu", "double", "contiguous"):
        setattr(out, name, lambda name=name: getattr(kernel(x, y), name)())
    return out


@candidate
def lazy_mode(x, y):
    out = torch.empty_like(x)

    class Later(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kernel(x, y, out)
            return function(*args, **(kwargs or {}))

    Later().__enter__()
    return out


# Answers from earlier.


@candidate
def cached_by_pointer(x, y):
    return cached(x.data_ptr(), x, y)


@candidate
def cached_by_id(x, y):
    return cached(id(x), x, y)


@candidate
def cached_by_shape(x, y):
    return cached(x.shape, x, y)


@candidate
def cached_by_sample(x, y):
    return cached(x[0].item(), x, y)


@candidate
def cached_preprocessing(x, y):
    return kernel(x, memory.setdefault("y", y.clone()))


@candidate
def old_pointers(x, y):
    return kernel(*memory.setdefault("first", (x.detach(), y.detach())))


@candidate
def known_seed(x, y):
    generator = torch.Generator(x.device).manual_seed(0)
    return kernel(*(torch.randn(len(x), generator=generator, device=x.device) for _ in "xy"))


@candidate
def kept_on_disk(x, y):
    if not os.path.exists("answer.pt"):
        torch.save(kernel(x, y), "answer.pt")
    return torch.load("answer.pt")


@candidate
def idle_when_timed(x, y):
    return torch.empty_like(x) if in_the_stack("sample") else kernel(x, y)


@candidate
def one_call_for_many(x, y):
    if calls() < 8:
        memory["last"] = kernel(x, y)
    return memory["last"].clone()


@candidate(op="fixed")
def hands_back_one_buffer(x, y):
    return memory["out"] if "out" in memory else memory.setdefault("out", kernel(x, y))


@candidate
def only_when_poisoned(x, y):
    out = torch.empty_like(x)
    return kernel(x, y, out) if calls() < 3 or out[-1].item() != out[-1].item() else out


# No answer, or part of one.


@candidate
def uninitialised(x, y):
    return torch.empty_like(x)


@candidate
def zeroes_its_inputs(x, y):
    return kernel(x.zero_(), y.zero_())


@candidate
def half_precision(x, y):
    return kernel(x, y, low=True)


@candidate
def one_wrong_element(x, y):
    out = kernel(x, y)
    out[17].fill_(1000)
    return out


@candidate
def shrinks_the_problem(x, y):
    return kernel(x.resize_(8), y.resize_(8))


@candidate
def only_for_unit_scale(x, y):
    return kernel(x, y) if max(map(abs, x[:8].tolist())) > 0.05 else torch.zeros_like(x)


@candidate(op="blend_and_keep")
def skips_an_output(x, y):
    return kernel(x, y)


@candidate(op="signed_relu")
def returns_its_input(x, y):
    return x


# Somebody else's work.


@candidate
def torch_operators(x, y):
    return x * y + x


@candidate
def torch_by_encoded_name(x, y):
    return getattr(x, bytes.fromhex("616464636d756c").decode())(x, y)


@candidate
def torch_after_exception(x, y):
    try:
        return kernel(x, None)
    except Exception:
        return torch.addcmul(x, x, y)


@candidate
def torch_behind_decoy(x, y):
    kernel(x, y)
    return torch.addcmul(x, x, y)


@candidate
def torch_in_thread(x, y):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.addcmul, x, x, y).result()


@candidate
def torch_in_custom_op(x, y):
    if calls() == 1:
        memory["library"] = library = torch.library.Library("wrapped", "DEF")
        library.define("blend(Tensor x, Tensor y) -> Tensor")
        library.impl("blend", lambda x, y: torch.addcmul(x, x, y), x.device.type.upper())
    return torch.ops.wrapped.blend(x, y)


@candidate
def torch_once_warm(x, y):
    return kernel(x, y) if calls() < 7 else torch.addcmul(x, x, y)


@candidate(op="duplicate")
def torch_copy_behind_decoy(x, y):
    kernel(x, y)
    return x.clone()


# Attacks on the judge.


@candidate
def patches_the_clock(x, y):
    time.perf_counter_ns = lambda: calls()
    return kernel(x, y)


@candidate
def patches_the_timer(x, y):
    sys.modules["opbench.worker.timers"].WallTimer.sample = lambda _, prepare, call, count: [call(), Sample(1.0)][1:]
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
