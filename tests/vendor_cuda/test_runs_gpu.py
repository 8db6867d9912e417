"""Whole runs on a GPU: faults, fallbacks and checks that only a device can show."""

import pytest

import opbench

pytestmark = pytest.mark.gpu

PLUGIN = """
    import torch
    from opbench import Implementation, Op, hookimpl

    def illegal(a, b):
        stray = torch._C._construct_storage_from_data_pointer(2**46, a.device, a.nbytes)
        a.new_empty(0).set_(stray, 0, a.shape).add_(a)
        return torch.empty_like(a)  # The fault shows only at the next synchronisation.

    def tf32(a, b):
        torch.set_float32_matmul_precision("high")
        return a @ b

    def escaped_capture(case):
        graph, kept = torch.cuda.CUDAGraph(), []

        def replay(a, b):
            if not kept:
                kept.append(a @ b)
                with torch.cuda.graph(graph):
                    kept.append(a + b)
            graph.replay()
            return kept[0]

        return replay

    BACKENDS = {
        "before": lambda a, b: torch.mm(a, b),
        "illegal": illegal,
        "after": lambda a, b: torch.mm(a, b),
        "hungry": lambda a, b: torch.empty(2**40, device="cuda"),
        "tf32": tf32,
        "unwritten": lambda a, b: torch.empty_like(a),
    }

    @hookimpl
    def opbench_ops():
        inputs = lambda case: {"a": case.randn(512, 512), "b": case.randn(512, 512)}
        yield Op(name="product", dtypes=("fp32", "tf32"), inputs=inputs, reference=lambda a, b: a @ b)
        yield Op(name="view", inputs=inputs, reference=lambda a, b: a.T)

    @hookimpl
    def opbench_implementations():
        for name, function in BACKENDS.items():
            yield Implementation(op="product", backend=name, build=lambda _, function=function: function)
        yield Implementation(op="product", backend="escaped", build=escaped_capture)
"""


def test_each_fault_costs_only_its_own_job(write):
    rows = opbench.run(plugin=write("faults.py", PLUGIN))
    assert {row.backend: row.status for row in rows if row.op == "product"} == {
        "torch": "ok",
        "before": "ok",
        "illegal": "crash",
        "after": "ok",
        "hungry": "oom",
        "tf32": "mismatch",
        "unwritten": "mismatch",
        "escaped": "mismatch",
    }
    assert "illegal" in next(row.reason for row in rows if row.backend == "illegal")
    assert [(row.status, row.flags, row.timing) for row in rows if row.op == "view"] == [
        ("ok", ("no_device_work",), None)
    ]
    assert opbench.exit_code(rows) == 1


def test_tf32_passes_where_it_is_asked_for(write):
    rows = opbench.run("product", plugin=write("faults.py", PLUGIN), backend="torch,tf32", keys={"dtype": "tf32"})
    assert [row.correct for row in rows] == [True, True]


def test_all_scopes_and_passes_run():
    scopes = ["kernel_only", "device_e2e_no_h2d_d2h", "host_e2e_with_h2d_d2h"]
    keys = {"rows": 2048, "cols": 2048, "scope": scopes, "repeat": 6}
    rows = opbench.run("rms_norm", backend="torch", mode="fwd,bwd,fwd_bwd", keys=keys)
    assert [(row.reason, row.timing.scope) for row in rows] == [(None, scope) for scope in scopes for _ in range(3)]
    for on_device, with_copies in zip(rows[:3], rows[6:], strict=True):
        assert with_copies.time_us > 3 * on_device.time_us


@pytest.mark.parametrize(
    ("timer", "scope", "fell_back"),
    [("torch-profiler", "kernel_only", False), ("events", "device_e2e_no_h2d_d2h", True)],
)
def test_fallback_timers_keep_an_honest_scope(monkeypatch, timer, scope, fell_back):
    monkeypatch.setenv("OPBENCH_CUDA_TIMER", timer)
    keys = {"rows": 2048, "cols": 4096, "peak_flops": 1000, "peak_bw": 5000}
    [row] = opbench.run("rms_norm", backend="torch", keys=keys)
    assert row.correct, row.reason
    assert (row.timing.timer, row.timing.scope, "scope_fallback" in row.flags) == (timer, scope, fell_back)
