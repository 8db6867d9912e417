"""The spec, the golden block and the GPU's times that the page on acceptance shows, together in one verdict."""

import hashlib
import json

from support.acceptance import EXAMPLES, QUICK, save, verdict_in
from support.departures import left_to


def test_they_give_a_verdict(cli, write, tmp_path):
    spec, golden, times = (json.loads(each.text) for each in left_to(__file__))
    golden["authorization"]["quote"] = quote = "The truth is torch's softsign."
    document = write("task_doc.snapshot.md", "\n" * 12 + f"{quote}\n\n")
    golden["taskdoc_snapshot"]["sha256"] = hashlib.sha256(document.read_bytes()).hexdigest()
    spec["params"][0]["dtype"] = ["float16"]
    spec["precision"]["case_target"] = 1
    # No CPU is to be held to a GPU's time, and the page has only that of one case.
    spec["perf"] = {
        "baseline": "gpu_external",
        "target_ratio": 1e-9,
        "case_selection": {"include_precision_tags": ["bndhi"]},
    }
    files = (save(tmp_path / "spec.json", spec | {"golden": golden}), "--baseline", save(tmp_path / "gpu.json", times))
    outcome = cli("accept", *files, "--backend", EXAMPLES / "softsign/kernel.py", *QUICK, "--out=verdict")
    assert (outcome.code, verdict_in(tmp_path / "verdict")["state"]) == (0, "PASSED"), outcome.stdout + outcome.stderr
    assert "tier 1" in outcome.stdout
