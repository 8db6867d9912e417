"""Guard bands around a model's tensors, an op's inputs, and whatever a call allocates."""

import pytest
import torch

import opbench
from opbench_kernel_files.sources import kernel_source, kernelbench_candidate, kernelbench_problem
from opbench_kernel_files.worker import guards

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

STRAYING = """
import torch
import triton
import triton.language as tl

@triton.jit
def move(source, source_at, target, target_at):
    tl.store(target + target_at, tl.load(source + source_at))

def write_past(tensor):
    move[(1,)](tensor, 0, tensor, tensor.numel())

def read_past(tensor, into):
    move[(1,)](tensor, tensor.numel(), into, 0)
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, keep):
        return x * keep

def get_inputs():
    return [torch.rand(4, 6), torch.rand(4, 6) < 0.5]
"""
SOLUTION = """
class ModelNew(torch.nn.Module):
    def forward(self, x, keep):
        out = torch.mul(x, keep, out=torch.empty_like(x))
        {}
        return out
"""
NORM = """
def solve(x, weight, eps):
    out = (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).clone()
    {}
    return out
"""
NORM_WITH_BACKWARD = """
def solve(x, weight, eps, out):
    out.copy_(x)

def solve_backward(grad_x, grad_weight):
    write_past(grad_weight)
"""


@pytest.fixture(params=DEVICES)
def verdicts(request, monkeypatch):
    """Runs sources, and gives the reason of each candidate's row."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(request.param == "cpu")))

    def run(op, sources, mode="fwd", **keys):
        keys = {"dtype": "fp32", "check_only": True, **keys}
        rows = opbench.run(op, sources=sources, backend="triton", mode=mode, keys=keys, device=request.param)
        return {row.candidate: row.reason for row in rows if row.candidate}

    return run


def test_a_model_that_strays_is_told_where(write, verdicts):
    endings = {
        "right": "pass",
        "input": "write_past(x)",
        "output": "write_past(out)",
        "freed": "write_past(x.new_ones(3)); x.clone()",
        "reads": "read_past(x, out)",
    }
    sources = [kernelbench_problem(write("masked.py", PROBLEM))]
    for name, ending in endings.items():
        file = write(f"{name}.py", STRAYING + SOLUTION.format(ending))
        sources.append(kernelbench_candidate(file, "masked", candidate=name))
    found = verdicts("masked", sources)
    assert "nan" in found.pop("reads").lower()
    assert found == {
        "right": None,
        "input": "the call wrote outside its argument args[0]",
        "output": "the call wrote outside the tensor that it returns",
        "freed": "the call wrote outside a tensor of shape [3] that it allocated",
    }


def test_a_kernel_that_strays_from_the_inputs_of_an_op_is_told_where(write, verdicts):
    endings = {"right": "pass", "input": "write_past(weight)", "output": "write_past(out)"}
    texts = {name: NORM.format(each) for name, each in (endings | {"reads": "read_past(weight, out)"}).items()}
    sources = [
        kernel_source(write(f"{name}.py", STRAYING + text), "rms_norm", backend="triton", candidate=name)
        for name, text in (texts | {"backward": NORM_WITH_BACKWARD}).items()
    ]
    found = verdicts("rms_norm", sources, mode="bwd", rows=3, cols=20)
    assert found == {
        "right": None,
        "input": "the call wrote outside its argument weight",
        "output": "the call wrote outside the tensor that it returns",
        "reads": "the call read outside its argument weight",
        "backward": "the call wrote outside the gradient of weight",
    }


def test_guarded_copies_keep_strides_alignment_and_shared_memory():
    base = torch.randn(8, 8)
    views = [base.t(), base[1:, 1:], base[0].expand(3, 8), base[:0], base.to_sparse()]
    copies = guards.with_guards(views)
    assert all(torch.equal(copy.to_dense(), view.to_dense()) for copy, view in zip(copies, views, strict=True))
    for copy, view in zip(copies[:3], views, strict=False):
        assert (copy.stride(), copy.data_ptr() % 64) == (view.stride(), view.data_ptr() % 64)
    copies[0].zero_()
    assert not copies[1].any()
    assert base.all()


@pytest.mark.parametrize("device", DEVICES)
def test_allocations_behave_as_ever(device):
    ones = torch.ones(2, 3, device=device)
    calls = [
        lambda: ones.new_ones(6).as_strided((2, 3), (3, 1), 0),
        lambda: ones.new_empty(1).resize_(2, 3).fill_(1),
        lambda: torch.ones_like(ones.t()).t().view(6).view(2, 3),
        lambda: ones.new_empty(4, dtype=torch.uint4).new_ones(2, 3, dtype=ones.dtype),
    ]
    for call in calls:
        assert torch.equal(guards.refuse_overruns(lambda call=call: {"": call()}, ones.device)[""], ones)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "grow", [lambda kept, like: kept.resize_as_(like), lambda kept, like: torch.neg(like, out=kept)]
)
def test_a_workspace_kept_from_an_earlier_case_can_grow(device, grow):
    large, calls = torch.ones(1000, device=device), []
    kept = guards.watched(lambda: large.new_zeros(4), large.device)
    guards.watched(lambda: calls.append(grow(kept, large)), large.device)
    assert (len(calls), kept.shape, kept.untyped_storage().nbytes()) == (1, large.shape, large.nbytes)


def test_what_an_autotuner_times_gets_no_bands():
    def do_bench(call):
        return call()

    made = guards.watched(lambda: [do_bench(lambda: torch.empty(4)), torch.empty(4)], torch.device("cpu"))
    assert [each.untyped_storage().resizable() for each in made] == [True, False]


def test_a_compiler_is_given_only_the_kernel_s_own_code():
    compiled = []

    def backend(graph, _):
        compiled.extend(str(node.target) for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    @torch.compile(backend=backend)
    def kernel(x):
        return x.nonzero().abs()

    x = torch.ones(3)
    guards.watched(lambda: kernel(x), x.device)
    assert compiled == ["abs"]
    traced = {code.co_filename for code in (each() for each in torch._dynamo.convert_frame.input_codes.seen) if code}
    assert guards.__file__ not in traced


@pytest.mark.gpu
def test_bands_are_in_place_before_another_stream_writes():
    side, device = torch.cuda.Stream(), torch.device("cuda", torch.cuda.current_device())

    def call():
        torch.cuda._sleep(200_000_000)
        out = torch.empty(1000, device=device)
        with torch.cuda.stream(side):
            return out.fill_(7)

    assert (guards.watched(call, device) == 7).all()
