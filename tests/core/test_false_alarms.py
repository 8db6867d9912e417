from bench.false_alarms import first_cases, over_seeds

import opbench


def alarms(ops, backend, keep=lambda jobs: True, seeds=range(20)):
    rows = opbench.execute(over_seeds(filter(keep, first_cases(ops, [backend], "cpu")), seeds))
    assert {row.op for row in rows if row.correct} == {op.name for op in ops}
    return [(row.op, row.case, row.mode, row.settings.seed, row.reason) for row in rows if row.failed]


def test_torch_passes_on_every_op_dtype_and_pass():
    assert alarms([op for op in opbench.catalogue().ops if not op.datasets], "torch") == []


def test_torch_passes_on_every_dataset_op_dtype_and_pass():
    # One seed, and not that of the datasets' own tests. The benchmark runs twenty.
    assert alarms([op for op in opbench.catalogue().ops if op.datasets], "torch", seeds=[1]) == []


def test_compiled_torch_passes():
    # One op and dtype, since each graph takes the C++ compiler several seconds. The benchmark runs them all.
    assert (
        alarms([opbench.catalogue().op("layer_norm")], "torch-compile", lambda jobs: jobs[0].case["dtype"] == "bf16")
        == []
    )
