import pytest

from support.kernel_files import CHALLENGE, EXAMPLES, NEW_HEADER, run_kernel, statuses

pytestmark = pytest.mark.gpu

PEAKS = ("--peak_bw=3000", "--peak_flops=800")


@pytest.mark.parametrize(
    ("example", "arguments", "status", "message"),
    [
        ("vector_add/vector_add.cu", [], "rejected", "wrote outside its argument C"),
        ("reduction/sum.cu", [], "mismatch", "total"),
        ("half_gemm/gemm.cu", ["--M=300", "--N=500", "--K=1000"], "mismatch", "C"),
        ("in_place/reverse.cu", [], "mismatch", "values: 2 of 1,000,000 values are wrong"),
        ("cutlass_gemm/gemm.cu", [], "mismatch", "C"),
        ("softmax/softmax.py", [], "mismatch", "out"),
        ("kernelbench/solution.py", ["--ref", EXAMPLES / "kernelbench/problem.py"], "mismatch", "negated"),
    ],
)
def test_each_example_passes_and_its_twin_fails(cli, example, arguments, status, message):
    right = EXAMPLES / example
    outcome, summary = run_kernel(cli, right, right.with_stem(f"{right.stem}_broken"), *arguments, quick=PEAKS)
    print(outcome.stdout)
    assert (outcome.code, statuses(summary)) == (1, ["ok", status])
    assert message in summary["results"][1]["error"]
    assert 0 < summary["kernel"]["min_ms"] <= summary["kernel"]["median_ms"] <= summary["kernel"]["max_ms"]
    assert summary["reference"]["median_ms"] > 0


def test_an_unchanged_file_is_not_compiled_again(cli, write):
    text = (EXAMPLES / "vector_add/vector_add.cu").read_text() + f"// {write('unique', '')}"
    runs = [run_kernel(cli, write(f"{folder}/k.cu", text), "--N=100", quick=PEAKS)[1] for folder in "ab"]
    assert [each["compiled"] for each in runs] == [True, False]
    assert runs[0]["bound"] == "launch"


def test_a_failed_launch_and_a_fault_are_not_timed(cli, write):
    text = """
        __global__ void k(float* x, long at) { x[at] = 1; }
        void solve(float* x, short threads, short far, cudaStream_t s) { k<<<1, threads, 0, s>>>(x, long(far) << 40); }
    """
    _, summary = run_kernel(cli, write("k.cu", text), "--set", "threads.far=[2000,0],[1,1],[1,0]", quick=PEAKS)
    assert statuses(summary) == ["error", "crash", "ok"]
    assert "a CUDA call or launch in the file failed: invalid" in summary["error"]


def test_a_file_that_finds_no_memory_is_oom(cli, write):
    text = "void solve(float* x) { void* all; cudaMalloc(&all, 1L << 50); }"
    assert statuses(run_kernel(cli, write("k.cu", text), quick=PEAKS)[1]) == ["oom"]


def test_against_an_op_with_its_backward(cli):
    arguments = ("--against=rms_norm", "--rivals=torch", "--mode=fwd,bwd", "--role=grad_weight=zeroed", "--rows=500")
    outcome, summary = run_kernel(cli, EXAMPLES / "against/rms_norm.cu", *arguments, "--cols=1000", quick=PEAKS)
    print(outcome.stdout)
    assert statuses(summary) == ["ok", "ok"]


def test_the_sanitizer_and_the_profiler(cli, write):
    reads_too_far = (EXAMPLES / "reduction/sum.cu").read_text().replace("i < N;", "i <= N;")
    files = (EXAMPLES / "reduction/sum.cu", EXAMPLES / "reduction/sum_broken.cu", write("far.cu", reads_too_far))
    outcome, summary = run_kernel(cli, *files, "--N=5000", "--sanitize", "--profile", quick=PEAKS)
    print(outcome.stdout)
    right, racing, far = (each["sanitizer"] for each in summary["results"])
    assert right["verdict"] == "clean", right["summary"]
    assert "sum_broken.cu:" in racing["racecheck"]["places"][0]
    assert "Invalid __global__ read" in far["memcheck"]["places"][0]
    assert [each["blocks"] for each in summary["profile"].get("kernels", ())] == [1024], summary["profile"]


def test_guard_bands_do_not_hide_a_model_s_overrun_from_the_sanitizer(cli, write):
    right = (EXAMPLES / "kernelbench/solution.py").read_text()
    unmasked = write("unmasked.py", right.replace("features), mask=offsets < count)", "features))"))
    arguments = ("--ref", EXAMPLES / "kernelbench/problem.py", "--batch_size=3", "--features=100", "--sanitize")
    _, summary = run_kernel(cli, unmasked, *arguments, quick=PEAKS)
    assert summary["error"] == "the call wrote outside the tensor that it returns"
    assert summary["sanitizer"]["verdict"] == "faulty", summary["sanitizer"]["summary"]
    assert "Invalid __global__ write" in summary["sanitizer"]["memcheck"]["places"][0]


def test_habits_of_real_files(cli, write):
    """Two versions with the same names and statics, one that expects host memory, and one that calls cuBLAS."""
    write("ref.py", "def reference(x, y, factor):\n    y.copy_(x * factor)")
    versioned = """
        #include <cuda_fp16.h>
        template <int> float gain() {{ static float kept = {0}; return kept; }}
        template <int> __global__ void k(const float* x, float* y, float factor) {{ *y = *x * factor / {0}; }}
        extern "C" void solve(const float* x, float* y, half factor, int n) {{
          for (int i = 0; i < n; ++i) k<0><<<1, 1>>>(x + i, y + i, __half2float(factor) * gain<0>());
          cudaDeviceSynchronize();
        }}
    """
    staged = """
        #include "solve.h"
        __global__ void k(float* x, float factor) { x[threadIdx.x] *= factor; }
        void solve(const float* x, float* y, float factor, int n) {
          float* own;
          cudaMalloc(&own, 4 * n);
          cudaMemcpy(own, x, 4 * n, cudaMemcpyHostToDevice);
          k<<<1, n>>>(own, factor);
          cudaMemcpy(y, own, 4 * n, cudaMemcpyDeviceToHost);
          cudaFree(own);
        }
    """
    library = """
        #include <cublas_v2.h>
        void solve(const float* in, float* out, float a, int count) {
          static cublasHandle_t handle;
          if (!handle) cublasCreate(&handle);
          cublasSaxpy(handle, count, &a, in, 1, out, 1);
        }
    """
    texts = {"v1": versioned.format(1), "v2": versioned.format(2), "staged": staged, "library": library}
    outcome, summary = run_kernel(
        cli, *(write(f"{name}.cu", text) for name, text in texts.items()), "--n=8", quick=PEAKS
    )
    print(outcome.stdout)
    assert statuses(summary) == ["ok"] * 4


def test_a_challenge(cli, write):
    write("challenge.py", CHALLENGE.format(header=NEW_HEADER))
    text = """
        __global__ void k(const float* a, float* b, size_t n) { *b = *a; while (n--) *b = fmaxf(*b, a[n]); }
        extern "C" void solve(const float* a, float* b, size_t n) { k<<<1, 1>>>(a, b, n); }
    """
    assert statuses(run_kernel(cli, write("starter/k.cu", text), quick=PEAKS)[1]) == ["ok"] * 4


def test_tilelang(cli, write):
    write("ref.py", "def reference(x):\n    return 2 * x")
    text = """
        import functools
        import tilelang
        import tilelang.language as T
        import torch

        @functools.cache
        def compiled(n):
            @T.prim_func
            def double(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
                with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
                    for i in T.Parallel(128):
                        y[block * 128 + i] = 2 * x[block * 128 + i]
            return tilelang.compile(double)

        def setup(N):
            return {"inputs": {"x": torch.randn(N), "y": torch.empty(N)}, "outputs": ["y"]}

        def run_kernel(x, y):
            compiled(len(x))(x, y)
    """
    _, summary = run_kernel(cli, write("k.py", text), quick=PEAKS)
    assert (summary["status"], summary["dims"]) == ("ok", {"N": 1_000_000}), summary["error"]
