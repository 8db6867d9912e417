"""Small stand-ins for the files that the manual's examples expect their reader to have."""

import json

import pyarrow.parquet as pq

import opbench
from opbench_pipeline.cache.sample_data import click_log
from support.departures import left_to
from support.manual import ROOT
from support.results import row, write_run

EXAMPLES = ROOT / "docs/examples"
[CANDIDATE] = [each.text for each in left_to(__file__)]
SUITE = '[set]\nrepeat = 6\ncache = "warm"\n\n[ops.rms_norm]\nrows = 8\ncols = 64\n'
WORKLOAD = {"cases": [{"arg_type": "default", "dtype": "float32", "M": 8, "K.N": [[16, 32]]}]}
XPU_PERF_ROW = {"op_name": "gemm", "provider": "torch", "arguments": {"M": 8}, "targets": {"latency(us)": 10.0}}
PROFILE = "Name,Type,Accelerator Core,Start Time(us),Duration(us)\nMatMulV2,MatMulV2,AI_CORE,1,7\n"
DEFINITION = {
    "name": "rmsnorm_h128",
    "op_type": "rmsnorm",
    "axes": {"batch_size": {"type": "var"}, "hidden": {"type": "const", "value": 128}},
    "inputs": {"x": {"shape": ["batch_size", "hidden"], "dtype": "float32"}},
    "outputs": {"y": {"shape": ["batch_size", "hidden"], "dtype": "float32"}},
    "reference": "def run(x):\n    return x * x.square().mean(-1, keepdim=True).rsqrt()\n",
}
TRACE = {
    "definition": "rmsnorm_h128",
    "workload": {"uuid": "1", "axes": {"batch_size": 3}, "inputs": {"x": {"type": "random"}}},
}
SOLUTION = {
    "name": "mine",
    "definition": "rmsnorm_h128",
    "spec": {"language": "triton", "entry_point": "main.py::run", "destination_passing_style": False},
}
SPEC = {
    "op": "RmsNorm",
    "params": [
        {"name": "x", "io": "in", "dtype": ["float32"], "dims": ["rows", "cols"]},
        {"name": "weight", "io": "in", "dtype": ["float32"], "dims": ["cols"]},
        {"name": "eps", "io": "attr", "dtype": ["double"], "default": 1e-6},
        {"name": "out", "io": "out", "dtype": ["<from_input>"]},
    ],
    "precision": {"case_source": "taskdoc", "cases": [{"shape": [4, 64], "dtype": "float32"}]},
}
FLAGGEMS = f"""
import torch, triton, triton.language as tl

device = "cpu"

{CANDIDATE}

def enable(lib):
    lib.impl("cos", cos, "CPU")
"""
INTERPRETED_NORM = """
import torch, triton, triton.language as tl

@triton.jit
def norm(x, y):
    at = 128 * tl.program_id(0) + tl.arange(0, 128)
    row = tl.load(x + at)
    tl.store(y + at, row * tl.rsqrt(tl.sum(row * row) / 128))

def run(x):
    norm[(len(x),)](x, y := torch.empty_like(x))
    return y
"""


def bring(page, folder):
    def put(name, content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")

    def example(name):
        return (EXAMPLES / name).read_text(encoding="utf-8")

    write_run(folder / "opbench-runs/earlier", [row()])
    put("kernels.toml", SUITE)
    match page:
        case "README":
            opbench.write_baseline([folder / "opbench-runs"], folder / "baseline.json")
            put("my_gemm.cu", example("kernels/half_gemm/gemm.cu"))
            put("my_gemm_ref.py", example("kernels/half_gemm/gemm_ref.py"))
            put("spec.json", SPEC)
            put("candidates/aten__cos.py", CANDIDATE)
        case "cluster":
            put("candidates/aten__cos.py", CANDIDATE)
        case "opinfo":
            put("site/flag_gems-5.0.2.dist-info/METADATA", "Name: flag-gems\nVersion: 5.0.2\n")
            put("site/flag_gems.py", FLAGGEMS)
        case "evaluation":
            put("answers/aten__cos.py", CANDIDATE)
            problem = example("kernels/kernelbench/problem.py").replace("4096", "16")
            put("KernelBench/level1/1_ReLU.py", problem)
            put("solutions/level_1_problem_1_sample_0_kernel.py", problem.replace("class Model(", "class ModelNew("))
        case "problem-sets":
            put("kernel.py", DEFINITION["reference"])
            put("flashinfer_trace/definitions/rmsnorm/rmsnorm_h128.json", DEFINITION)
            put("flashinfer_trace/workloads/rmsnorm/rmsnorm_h128.jsonl", TRACE)
            sources = [{"path": "main.py", "content": INTERPRETED_NORM}]
            put("flashinfer_trace/solutions/rmsnorm/mine.json", {**SOLUTION, "sources": sources})
        case "generate":
            put("reply.md", f"```python\n{CANDIDATE}\n```")
        case "importing":
            put("reports/gemm-torch.jsonl", XPU_PERF_ROW)
            put("workloads/basic/gemm.json", WORKLOAD)
        case "ascend":
            put("kernel_details.csv", PROFILE)
        case "pipeline":
            pq.write_table(click_log(600), folder / "train.parquet", row_group_size=256)
            for number, name in enumerate(("base", "deep_seed1", "deep_seed2"), start=1):
                put(f"outputs/{name}/evaluation.json", {"auc": 0.7, "logloss": 0.4})
                put(f"outputs/{name}/validation_predictions.jsonl", f'{{"score": 0.5}}\n{{"score": 0.{number}}}\n')
