"""A backend for the one kernel that `build_vllm.py` compiles for Hopper and vLLM's releases do not."""

import importlib

from opbench import Implementation, hookimpl


def build(case):
    return importlib.import_module("vllm._custom_ops").allspark_w8a16_gemm


@hookimpl
def opbench_implementations():
    yield Implementation(op="vllm::allspark_w8a16_gemm", backend="allspark", build=build, platforms="nvidia")
