"""Guard bands change nothing for code that stays within its tensors."""

import pytest
import torch

from opbench.worker.check import guard_bands
from opbench.worker.check.bound_call import ArgumentRoles, BoundCall
from opbench.worker.devices import discovery
from support.running import run_here

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def watched(function, device, **inputs):
    def make_call(arguments):
        call = BoundCall(ArgumentRoles((), (), (), ()), "fwd", function, arguments, None)
        call.run()
        return call

    platform = discovery.activate("cpu", "cpu") if str(device) == "cpu" else discovery.activate("nvidia", "cuda:0")
    return guard_bands.call_between_guard_bands(make_call, inputs, platform).outputs.result


def test_guarded_copies_keep_strides_alignment_and_shared_memory():
    base = torch.randn(8, 8)
    views = [base.t(), base[1:, 1:], base[0].expand(3, 8), base[:0], base.to_sparse()]
    copies = watched(lambda views: views, "cpu", views=views)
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
        assert torch.equal(watched(call, ones.device), ones)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "grow", [lambda kept, like: kept.resize_as_(like), lambda kept, like: torch.neg(like, out=kept)]
)
def test_a_workspace_kept_from_an_earlier_case_can_grow(device, grow):
    large, calls = torch.ones(1000, device=device), []
    kept = watched(lambda: large.new_zeros(4), large.device)
    watched(lambda: calls.append(grow(kept, large)), large.device)
    assert (len(calls), kept.shape, kept.untyped_storage().nbytes()) == (1, large.shape, large.nbytes)


def test_what_an_autotuner_times_gets_no_bands():
    def do_bench(call):
        return call()

    made = watched(lambda: [do_bench(lambda: torch.empty(4)), torch.empty(4)], torch.device("cpu"))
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
    watched(lambda: kernel(x), x.device)
    assert compiled == ["abs"]
    traced = {code.co_filename for code in (each() for each in torch._dynamo.convert_frame.input_codes.seen) if code}
    assert guard_bands.__file__ not in traced


@pytest.mark.gpu
def test_bands_are_in_place_before_another_stream_writes():
    side, device = torch.cuda.Stream(), torch.device("cuda", torch.cuda.current_device())

    def call():
        torch.cuda._sleep(200_000_000)
        out = torch.empty(1000, device=device)
        with torch.cuda.stream(side):
            return out.fill_(7)

    assert (watched(call, device) == 7).all()


def test_a_call_may_make_a_tensor_subclass():
    class Marked(torch.Tensor):
        pass

    def marks(x, weight, eps):
        Marked()
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    assert run_here("rms_norm", {"marks": marks}, case={"rows": 4, "cols": 8})["marks"].status == "ok"


def test_torchs_gradients_of_views_stay_within_bands_that_share_a_storage(monkeypatch):
    monkeypatch.setattr(guard_bands, "_can_slice_storage", lambda *_: False)

    def gradient(x):
        with torch.enable_grad():
            padded = torch.nn.functional.pad(x.requires_grad_(), (1, 1), "circular")
            return torch.autograd.grad(padded.sum() + x.as_strided((2,), (2,)).sum(), x)[0]

    assert watched(gradient, "cpu", x=torch.ones(1, 1, 4)).flatten().tolist() == [3, 1, 2, 2]
