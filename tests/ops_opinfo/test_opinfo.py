import random
from types import SimpleNamespace

import pytest
import torch

import opbench
from opbench import sdk
from opbench_ops_opinfo.answers import as_it_is
from opbench_ops_opinfo.portable import adjust_values
from opbench_ops_opinfo.sample import Sample

CHECKED = {"check_only": True}
SEVERAL_ANSWERS = "opinfo::topk,opinfo::linalg.svd,opinfo::linalg.qr,opinfo::nextafter"

OTHER_ANSWERS = """
import torch
from attrs import evolve

from opbench import Implementation, hookimpl


def topk(x, k, dim=-1, *args):
    values, indices = torch.topk(x.flip(dim), k, dim, *args)
    return values, (x.shape[dim] if x.ndim else 1) - 1 - indices


def svd(x, **options):
    left, values, right = torch.linalg.svd(x, **options)
    return -left, values, -right


def qr(x):
    return [-part for part in torch.linalg.qr(x)]


FUNCTIONS = {
    "other": {"topk": topk, "linalg.svd": svd, "linalg.qr": qr, "nextafter": torch.nextafter},
    "wrong": {
        "topk": lambda *args: (torch.topk(*args)[0], torch.zeros_like(torch.topk(*args)[1])),
        "linalg.svd": lambda x, **options: (svd(x, **options)[0], *torch.linalg.svd(x, **options)[1:]),
        "linalg.qr": lambda x: (qr(x)[0], torch.linalg.qr(x)[1]),
        "nextafter": lambda x, y: torch.broadcast_tensors(x, y)[0].clone(),
    },
}


def rms_norm(x, shape, weight=None, eps=None):
    # Its gradient differs from the host's by a few roundings.
    dims = tuple(range(-len(shape), 0))
    scaled = x / (x.square().mean(dims, keepdim=True) + (eps or torch.finfo(x.dtype).eps)).sqrt()
    return scaled if weight is None else scaled * weight


def instance_norm(x, running_mean=None, running_var=None, **options):
    result = torch.nn.functional.instance_norm(x, running_mean, running_var, **options)
    if running_var is not None:
        running_var.copy_(running_var.nextafter(2 * running_var))
    return result


def logspace(*args, dtype=None, **options):
    # Powers that are a rounding too small, as `powf` may give.
    whole = [int(arg) for arg in args[:2]]
    return (torch.logspace(*whole, *args[2:], dtype=torch.float64) * (1 - 1e-7)).add(2e-7).to(dtype)


FUNCTIONS["rounded"] = {
    "nn.functional.rms_norm": rms_norm,
    "nn.functional.instance_norm": instance_norm,
    "logspace": logspace,
}


def replacing(function):
    def call(samples, precision, **groups):
        tensors = groups["*variables"] | groups["*constants"]
        return {sample.name: evolve(sample, function=function).run(tensors, "cpu") for sample in samples}

    return lambda case: call


@hookimpl
def opbench_implementations():
    for backend, functions in FUNCTIONS.items():
        for name, function in functions.items():
            yield Implementation(op=f"opinfo::{name}", backend=backend, build=replacing(function))
"""


@pytest.fixture(scope="module")
def engine():
    """Shared, since each worker takes seconds to import torch's database."""
    with opbench.Engine() as shared:
        yield shared


def test_only_what_names_the_dataset_loads_it(write):
    plugin = write("probe.py", "import sys\nloaded = lambda: any('common_methods_inv' in name for name in sys.modules)")
    with opbench.Engine(), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugin.parent)
        assert "opinfo" in opbench.catalogue().datasets
        assert opbench.plan(dataset="aten", preset="smoke", device="cpu")
        assert not sdk.ask_worker("probe:loaded")


def test_list_shows_a_dataset_or_one_of_its_ops(cli, engine):
    ops = {op["name"]: op for op in cli("list", "--dataset", "opinfo", "--json").json["ops"]}
    assert len(ops) >= 600
    assert all(name.startswith("opinfo::") for name in ops)
    assert ops["opinfo::nn.functional.conv2d"]["modes"] == ["fwd", "bwd", "fwd_bwd"]
    assert ops["opinfo::bitwise_not"]["modes"] == ["fwd"]
    assert "fp32" not in ops["opinfo::bitwise_not"]["dtypes"]
    assert cli("list", "aten").stdout.endswith("110 ops\n")
    assert "samples" in cli("list", "opinfo::exp").stdout
    assert "the nearest is 'opinfo'" in cli("list", "--dataset", "opnfo").stderr


def test_torchs_own_kernels_pass_a_seeded_sample_in_both_passes(engine):
    jobs = opbench.plan(dataset="opinfo", mode="fwd,bwd", preset="standard", device="cpu", keys=CHECKED)
    # Making this one's samples takes a second.
    usable = [job for job in jobs if not job.unsupported and job.op != "opinfo::grid_sampler_3d"]
    rows = opbench.execute(random.Random(0).sample(usable, 60))
    assert [(row.op, row.reason) for row in rows if row.failed] == []
    assert min(sum(row.correct and row.mode == mode for row in rows) for mode in ("fwd", "bwd")) >= 10


def test_a_check_of_shapes_alone_says_so_and_a_case_can_be_timed(engine, write):
    suite = write("suite.toml", "ops = ['opinfo::randn', 'opinfo::isnan', 'opinfo::nn.functional.batch_norm']")
    random_op, isnan, in_place = opbench.run(
        suite=suite, mode="fwd", device="cpu", keys={"repeat": 3, "cache": "warm", "peak_flops": 1, "peak_bw": 1}
    )
    assert "form_only" in random_op.flags
    assert {"weak_check", "bad_case", "form_only"}.isdisjoint(isnan.flags)
    assert (in_place.correct, in_place.time_us > 0) == (True, True)


def test_any_right_answer_passes_and_no_wrong_one(engine, write):
    keys = CHECKED | {"dtype": ["fp32", "int8"]}
    rows = opbench.run(plugin=write("answers.py", OTHER_ANSWERS), backend="other,wrong", device="cpu", keys=keys)
    ran = [row for row in rows if row.status != "unsupported"]
    assert {row.op for row in ran} == set(SEVERAL_ANSWERS.split(","))
    assert {(row.backend, row.status) for row in ran} == {("other", "ok"), ("wrong", "mismatch")}, ran


def test_another_rounding_is_no_fault(engine, write):
    ops = {
        "opinfo::nn.functional.rms_norm": {"dtype": "fp32", "mode": "bwd", "seed": [0, 1, 2]},
        "opinfo::nn.functional.instance_norm": {"dtype": "fp32"},
        "opinfo::logspace": {"dtype": "int64"},
    }
    rows = opbench.run(ops, plugin=write("answers.py", OTHER_ANSWERS), backend="rounded", device="cpu", keys=CHECKED)
    assert [(row.op, row.reason) for row in rows if not row.correct] == []


def test_a_call_that_would_be_made_on_the_host_gets_no_verdict(engine):
    [row] = opbench.run("opinfo::broadcast_shapes", device="cpu", keys=CHECKED)
    assert (row.status, row.reason_code) == ("unsupported", "no_truth")


def test_a_quotient_is_truncated_alike_with_and_without_rounding():
    dividend, divisor = torch.linspace(1, 9, 500).bfloat16(), torch.tensor(0.1, dtype=torch.bfloat16)
    adjust_values(SimpleNamespace(name="div", full_name="div.trunc_rounding"), [dividend, divisor])
    assert torch.equal((dividend / divisor).trunc().double(), (dividend.double() / divisor.double()).trunc())
    assert dividend.count_nonzero() > 300


@pytest.mark.parametrize("start", [0, 2])
def test_a_storage_offset_does_not_count_a_guard_band(start):
    given = SimpleNamespace(input=torch.arange(6.0)[start:], args=((2,), (2,)), kwargs={"storage_offset": 1})
    sample, [name] = Sample.of(0, given, on_host=False, function=torch.as_strided, answer=as_it_is)
    [result] = sample.run({name: torch.arange(-3.0, 6)[3 + start :]}, torch.device("cpu"))
    assert result.tolist() == [1, 3]


@pytest.mark.gpu
def test_cuda_passes_where_it_may_differ_from_the_host(engine):
    names = "sort topk mode linalg.svd linalg.eigh linalg.lstsq native_layer_norm tensor_split to nn.functional.conv2d"
    rows = opbench.run(*(f"opinfo::{name}" for name in names.split()), mode="fwd,bwd", device="cuda", keys=CHECKED)
    assert [(row.op, row.case, row.mode, row.reason) for row in rows if row.failed] == []
    assert len({row.op for row in rows if row.correct}) == len(names.split())
