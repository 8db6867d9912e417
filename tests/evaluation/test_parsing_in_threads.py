"""A judge reads candidates in many threads, and some releases of Python cannot parse in two at once."""

import ast
import time
from concurrent.futures import ThreadPoolExecutor

from opbench import sdk
from opbench_evaluation.code_files import defined_names
from opbench_evaluation.signatures import parse_signature
from opbench_kernel_files import python_text


def test_no_two_threads_parse_at_once(write, monkeypatch):
    parse, inside, crowds = ast.parse, [], []

    def slowly(*arguments):
        inside.append(None)
        time.sleep(0.05)
        crowds.append(len(inside))
        inside.pop()
        return parse(*arguments)

    path = write("kernel.py", "def read_by_four_threads(): ...")
    readers = [
        lambda: sdk.local_files([path]),
        lambda: python_text.parse(path),
        lambda: list(defined_names(path.read_bytes())),
        lambda: parse_signature("silu(x)"),
    ]
    with monkeypatch.context() as patched, ThreadPoolExecutor(len(readers)) as threads:
        patched.setattr(ast, "parse", slowly)
        list(threads.map(lambda read: read(), readers))
    assert crowds == [1, 1, 1, 1]
