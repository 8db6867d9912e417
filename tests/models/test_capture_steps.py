"""What `capture` makes of a whole step: its account, the ops that are written out, and the replays of the rest."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

import opbench
from opbench.recording import steps
from opbench.recording.captured import Call
from opbench.recording.device_record import attribute, profiling, with_shapes_of
from opbench.sdk import Account
from support import models
from support.models import WIDTH, Feed, Norm

QUICK = {"cache": "warm", "repeat": 1, "warmup": 0, "hazards": False, "peak_flops": 1, "peak_bw": 1}


def ops_of(module, *args):
    with opbench.capture() as captured:
        module(*args)
    return Counter(region.case.op for region in captured.regions if region.site and region.case.op != "matmul")


def test_a_cpu_that_was_slow_only_while_it_was_profiled_is_profiled_again(monkeypatch):
    accounts = iter(Account(device="cpu", busy_us=busy_us, clock_us=100) for busy_us in (130, 95, 105))
    monkeypatch.setattr(steps, "_capture_once", lambda *_: SimpleNamespace(account=next(accounts)))
    assert [steps.capture_step(None, None).account.busy_us for _ in range(2)] == [95, 105]


def test_a_step_is_accounted_for_and_every_case_replays(cli):
    outcome = cli("capture", f"{Path(models.__file__)}:build", "--out", "suite.yaml")
    assert outcome.code == 0, outcome.stderr
    assert all(words in outcome.stdout for words in ("Device time by module", "has a case", "bound by the host"))
    rows = opbench.run(suite="suite.yaml", backend="torch", device="cpu", keys=QUICK, executor="in-process")
    assert [row.reason for row in rows if row.status != "ok"] == []
    named = {(row.op, row.mode) for row in rows if row.correct}
    assert named >= {(op, mode) for op in ("rms_norm", "swiglu", "linear_cross_entropy") for mode in ("fwd", "bwd")}
    assert next(row.settings.strides for row in rows if row.op == "rms_norm") == "x:24x32:96x1"
    replayed = {row.case["operator"]: row for row in rows if row.op == "aten_call"}
    assert {"embedding_dense_backward", "native_batch_norm_backward"} <= replayed.keys()
    assert not {"sigmoid", "sqrt", "_log_softmax", "view"} & replayed.keys()
    torch.manual_seed(0)
    models.Speller()
    assert torch.equal(torch.load(replayed["embedding"].settings.inputs)["a1"], torch.randint(models.WORDS, (2, 12)))


def test_backward_time_goes_to_the_module_whose_forward_pass_caused_it():
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Sigmoid()))
    with opbench.capture() as captured:
        model(torch.randn(64, 64, requires_grad=True)).sum().backward()
    places = {(share.op, share.module, share.mode) for share in captured.account.shares}
    assert places >= {("aten::tanh_backward", "0", "bwd"), ("aten::sigmoid_backward", "1.0", "bwd")}
    assert captured.account.coverage == 1


def test_an_accelerators_kernels_go_to_the_calls_that_launched_them():
    def event(name, start, end, number=0, launcher=0, shapes=(), place="CPU"):
        values = {"name": name, "start_ns": start, "end_ns": end, "duration_ns": end - start, "shapes": shapes}
        values |= {"correlation_id": number, "linked_correlation_id": launcher, "start_thread_id": 1}
        values |= {"device_type": SimpleNamespace(name=place), "is_user_annotation": False}
        return SimpleNamespace(**{key: (lambda value=value: value) for key, value in values.items()})

    product, copy = Call("aten::mm", ((2, 3), (3, 4)), "a", "cuda:0"), Call("aten::clone", ((2, 4),), "b", "cuda:0")
    events = [
        event("aten::linear", 0, 50, 1),
        event("aten::mm", 10, 40, 2, shapes=[[2, 3], [3, 4]]),
        event("cudaLaunchKernel", 20, 30, 3, launcher=2),
        event("aten::clone", 60, 90, 3, shapes=[[2, 4], []]),
        event("aten::copy_", 70, 80, 4),
        event("gemm", 1000, 5000, launcher=2, place="CUDA"),
        event("memcpy", 4000, 6000, launcher=4, place="CUDA"),
        event("my_triton_kernel", 9000, 10000, place="CUDA"),
    ]
    busy_us, unowned = attribute(events, [product, copy], "cuda:0", marked=False)
    assert (product.time_us, copy.time_us, busy_us, unowned) == (4, 2, 6, {("my_triton_kernel", "b", False): 1000})


def test_a_profile_without_shapes_gives_the_times_if_it_made_the_same_calls():
    def profile(function, *, shapes):
        x = torch.ones(2, 3)
        with profiling(shapes=shapes) as events:
            function(x)
        return events

    shaped, timed = profile(torch.tanh, shapes=True), profile(torch.tanh, shapes=False)
    (event,) = with_shapes_of(shaped, timed)
    assert (event.shapes(), event.start_ns(), event.end_ns()) == ([[2, 3]], timed[0].start_ns(), timed[0].end_ns())
    assert with_shapes_of(shaped, profile(torch.exp, shapes=False)) == shaped


class Clamped(Feed):
    def forward(self, x):
        return self.w2(functional.silu(self.w1(x).clamp(max=7)) * self.w3(x))


class Residual(Feed):
    def forward(self, x):
        return super().forward(x) + x


class FrozenStatistics(Norm):
    def forward(self, x):
        return x * (x.detach().square().mean(-1, keepdim=True) + self.tiny).rsqrt() * self.gain


class EpsOutside(Norm):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.tiny) * self.gain


class Remembering(Norm):
    def forward(self, x):
        self.last = x
        return super().forward(x)


class PlusOne(Norm):
    def forward(self, x):
        return functional.rms_norm(x, [WIDTH], eps=self.tiny) * (1 + self.gain)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(WIDTH, 16)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return value * functional.gelu(gate)


@pytest.mark.parametrize(
    ("module", "op"),
    [
        *[(Norm, "rms_norm"), (PlusOne, "rms_norm"), (Feed, "swiglu"), (Halves, "geglu")],
        *[(lookalike, None) for lookalike in (Clamped, Residual, FrozenStatistics, EpsOutside, Remembering)],
    ],
)
def test_a_module_is_an_op_by_what_it_does_and_a_lookalike_is_not(module, op):
    assert ops_of(module(), torch.randn(2, 5, WIDTH)) == ({op: 1} if op else {})


@pytest.mark.parametrize(
    "keys",
    [{"operator": "from_file"}, {"operator": "no_such"}, {"arguments": "__import__('os')"}, {"arguments": "1), (2"}],
)
def test_a_replayed_call_is_data_and_never_code(keys):
    with opbench.Engine("in-process"), pytest.raises(opbench.BadInput, match="takes"):
        opbench.plan("aten_call", keys=keys)
