import codecs
import json

import pytest
from hypothesis import given, strategies as st

import opbench
from opbench import BadInput
from opbench.sweep.syntax import parse_keys, parse_mapping

SUITES = {
    "toml": 'backends = ["torch"]\n[ops.rms_norm]\nrows = [2, 3]\neps = 1e-6\ndtype = "fp16"\n',
    "yaml": "backends: [torch]\nops:\n  rms_norm:\n    rows: [2, 3]\n    eps: 1e-6\n    dtype: fp16\n",
    "json": '{"backends": ["torch"],\n"ops": {"rms_norm": {"rows": [2, 3], "eps": 1e-6, "dtype": "fp16"}}}',
}
CASES = [{"rows": rows, "cols": 128, "eps": 1e-6, "dtype": "fp16"} for rows in (2, 3)]
NESTED_TEXT = st.recursive(
    st.text(), lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3), max_leaves=8
)


def planned(cli, *arguments):
    outcome = cli("run", *arguments, "--dry-run", "--json")
    assert outcome.code == 0, outcome.stderr
    return outcome.json


@given(st.dictionaries(st.text(), NESTED_TEXT, max_size=4))
def test_json_is_a_mapping_too(mapping):
    assert parse_mapping(json.dumps(mapping), "--op") == mapping


@given(st.text(alphabet="{}[]:,='\"\\ a1.", max_size=30))
def test_any_text_parses_or_gets_one_clear_error(text):
    for parse, start in ((lambda: parse_mapping(text, "--op"), "--op"), (lambda: parse_keys([text]), "--set")):
        try:
            parsed = parse()
        except BadInput as error:
            parsed = str(error)
        assert isinstance(parsed, dict) or parsed.startswith(start)


@pytest.mark.parametrize(
    "arguments",
    [
        ["rms_norm", "--set", "rows=2,3", "--set", "dtype=torch.float16", "--set", "eps=1e-6"],
        ["RMS_NORM", "--seqlen", "2,3", "--dtype=Half"],
        ["--op", "{rms_norm: {rows: [2, 3]}}", "--config", "{dtype: FP16}"],
        ["--op", "{rms_norm:", "default}", "--config", "{seq_len:", "[2,", "3],", "dtype:", "fp16}"],
        ["--operator", "rms_norm", "--rows", "2,3,2", "--dtype", "float16", "--steps", "5"],
    ],
)
def test_every_spelling_is_one_sweep(cli, arguments):
    jobs = planned(cli, *arguments, "--backend", "torch")
    assert [(job["op"], job["case"], job["mode"], job["backend"]) for job in jobs] == [
        ("rms_norm", case, "fwd", "torch") for case in CASES
    ]


@pytest.mark.parametrize("kind", SUITES)
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, kind):
    text = SUITES[kind]
    for name, data in (
        ("clean." + kind, text.encode()),
        ("SAVED." + kind.upper(), codecs.BOM_UTF8 + text.upper().replace("\n", "\r\n").encode()),
    ):
        (tmp_path / name).write_bytes(data)
        assert [job.case for job in opbench.plan(suite=tmp_path / name)] == CASES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rms_nrom"], "the nearest is 'rms_norm'"),
        (["rms_norm", "--backend", "torhc"], "the nearest is 'torch'"),
        (["rms_norm", "--set", "colz=3"], "the nearest is 'cols'"),
        (["rms_norm", "--set", "dtype=bf61"], "the nearest is 'bf16'"),
        (["rms_norm", "--set", "dtype=int8"], "unknown dtype for rms_norm 'int8'"),
        (["rms_norm", "--set", "rows=-1"], "rows must be 0 or more"),
        (["rms_norm", "--set", "rows=1.5"], "rows must be a whole number"),
        (["rms_norm", "--set", "cols=0"], "cols must be 1 or more"),
        (["rms_norm", "--set", "rows"], "KEY=VALUE"),
        (["rms_norm", "--mode", "back"], "unknown mode"),
        (["rms_norm", "--preset", "smok"], "the nearest is 'smoke'"),
        (["rms_norm", "--device", "gpu9"], "unknown device"),
        (["rms_norm", "--bakend", "torch"], "the nearest is '--backend'"),
        (["rms_norm", "--retry", "crashed", "--out", "run"], "the nearest is 'crash'"),
        (["rms_norm", "--executor", "locl"], "the nearest is 'local'"),
        (["--op", "{rms_norm: {rows: [1, 2}}"], "expected ',' or ']'"),
        (["--suite", "absent.toml"], "cannot read absent.toml"),
        (["--plugin", "absent.py"], "no plugin file"),
        (["--resume"], "need --out"),
        (
            [
                "rms_norm",
                *(f"--set={key}={','.join(map(str, range(1, 1001)))}" for key in ("rows", "cols", "seed")),
                "--backend=torch",
            ],
            "1,000,000,000 jobs",
        ),
    ],
)
def test_bad_input_gets_one_message_before_any_work(cli, tmp_path, arguments, message):
    outcome = cli("run", *arguments)
    assert (outcome.code, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1)
    assert message in outcome.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_ops_parameter_wins_over_a_setting_and_later_ones_are_stored_only_off_default(cli, write):
    plugin = write(
        "seeded.py",
        """
        from opbench import Op, hookimpl

        @hookimpl
        def opbench_ops():
            yield Op(name="seeded", params={"seed": 1, "new": 0}, added_params="new", inputs=dict, reference=dict)
        """,
    )
    jobs = planned(cli, "--plugin", plugin, "--set", "seed=7", "--set", "bench.seed=9", "--set", "new=0,1")
    assert [job["case"] for job in jobs] == [{"seed": 7, "dtype": "fp32"}, {"seed": 7, "new": 1, "dtype": "fp32"}]
    assert {job["settings"]["seed"] for job in jobs} == {9}
