"""Builds the kernels of the `vllm` dataset in vLLM's unpacked source, for Hopper and the installed torch.

vLLM's wheel needs the one torch that it was built for, and its own build fetches and compiles far more than these ops.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import setuptools
import torch
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension

VERSION = "0.13.0"

# Patterns under csrc/: the dataset's kernels, and whatever else the bindings name.
SOURCES = {
    "_C": """
        quantization/w8a8/cutlass/c3x/*sm90*.cu
        quantization/w8a8/cutlass/scaled_mm_c3x_sm90.cu
        quantization/cutlass_w4a8/w4a8_mm_entry.cu
        quantization/cutlass_w4a8/w4a8_utils.cu
        attention/*.cu
        mamba/mamba_ssm/*.cu
        quantization/activation_kernels.cu
        quantization/awq/*.cu
        quantization/fp4/*_entry.cu
        quantization/fused_kernels/*.cu
        quantization/gguf/*.cu
        quantization/gptq/*.cu
        quantization/gptq_allspark/*.cu
        quantization/gptq_marlin/*.cu
        quantization/hadamard/hadacore/*.cu
        quantization/marlin/sparse/*.cu
        quantization/w8a8/cutlass/*_entry.cu
        quantization/w8a8/fp8/*.cu
        quantization/w8a8/int8/*.cu
        sparse/cutlass/*_entry.cu
        *_kernel.cu
        *_kernels.cu
        cuda_view.cu
        custom_all_reduce.cu
        permute_cols.cu
        sampler.cu
        cutlass_extensions/common.cpp
        torch_bindings.cpp
    """,
    "_moe_C": """
        moe/*.cu
        moe/permute_unpermute_kernels/*.cu
        moe/torch_bindings.cpp
    """,
}
HOST_FLAGS = ["-O2", "-g0", "-DNDEBUG"]
# torch turns these operators off for extensions, and vLLM's kernels use them.
HALF_OPERATORS = ["HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS"]
NVCC_FLAGS = [
    "-O2",
    "-DNDEBUG",
    "-DENABLE_FP8",
    "-DENABLE_SCALED_MM_SM90=1",
    "-gencode=arch=compute_90a,code=sm_90a",
    "--extended-lambda",
    "--compress-mode=size",
    "-static-global-template-stub=false",
    *(f"-U__CUDA_NO_{name}__" for name in HALF_OPERATORS),
]


def header_folders():
    cutlass = importlib.util.find_spec("cutlass_library")
    if cutlass is None:
        sys.exit("the CUTLASS headers were not found: `pip install --no-deps nvidia-cutlass==4.2.0.0`")
    source = Path(cutlass.origin).with_name("source")
    # A toolkit with nvcc alone lacks the headers of cuBLAS and its like, which torch's wheels bring.
    beside_torch = Path(torch.__file__).parents[1].glob("nvidia/*/include")
    return [Path("csrc").absolute(), source / "include", source / "tools/util/include"], list(beside_torch)


def extension(name):
    first, last = header_folders()
    fallbacks = [f"-idirafter{folder}" for folder in last]
    return CUDAExtension(
        f"vllm.{name}",
        [str(path) for pattern in SOURCES[name].split() for path in sorted(Path("csrc").glob(pattern))],
        include_dirs=[str(folder) for folder in first],
        libraries=["cuda"],
        library_dirs=[f"{CUDA_HOME}/lib64/stubs"],
        py_limited_api=True,
        extra_compile_args={
            "cxx": HOST_FLAGS + fallbacks,
            "nvcc": NVCC_FLAGS + [f"-Xcompiler={flag}" for flag in fallbacks],
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help=f"the unpacked vllm-{VERSION}.tar.gz")
    source = parser.parse_args().source
    metadata = source / "PKG-INFO"
    if not metadata.is_file() or f"Name: vllm\nVersion: {VERSION}\n" not in metadata.read_text(encoding="utf-8"):
        parser.error(f"{source} is not the unpacked source of vLLM {VERSION}")
    if torch.version.cuda is None:
        parser.error("this torch has no CUDA")

    os.chdir(source)
    marlin = Path("csrc/quantization/gptq_marlin")
    if not (marlin / "kernel_selector.h").exists():  # Writing these files again would compile them again.
        subprocess.run([sys.executable, marlin / "generate_kernels.py", "9.0"], check=True)
    command = BuildExtension(setuptools.Distribution({"ext_modules": [extension(name) for name in SOURCES]}))
    command.build_lib, command.build_temp = ".", "build"
    command.ensure_finalized()
    command.run()


if __name__ == "__main__":
    main()
