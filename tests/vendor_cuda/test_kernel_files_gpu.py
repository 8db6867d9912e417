import pytest

from support.kernel_files import EXAMPLES, needs_nvcc, run_kernel, statuses

pytestmark = [pytest.mark.gpu, needs_nvcc]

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
    if outcome.code == 3 and "CUTLASS headers" in summary["error"]:
        pytest.skip(summary["error"])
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
    if right["verdict"] == "unavailable":
        pytest.skip(right["summary"][0])
    assert right["verdict"] == "clean"
    assert "sum_broken.cu:" in racing["racecheck"]["places"][0]
    assert "Invalid __global__ read" in far["memcheck"]["places"][0]
    assert [each["blocks"] for each in summary["profile"]["kernels"]] == [1024]
