import json

import pytest

import opbench

ATTENTION = {
    "arg_type": "llm",
    "attn_mode": "decode",
    "dtype": "bfloat16",
    "cache_dtype": ["bfloat16", "int8", "float16"],
}
ATTENTION |= {"q_head_num.kv_head_num": [[8, 2]], "head_dim": 64, "batch_size": 2, "cache_len": 100, "q_len": 4}
FILES = {
    "gemm.json": {
        "cases": [{"arg_type": "default", "dtype": ["tfloat32", "half"], "K.N": [[8, 16], [32, 8]], "M": [1, 2]}]
    },
    "llm/layer.json": {
        "gemm": [
            {
                "arg_type": "llm",
                "dtype": "float16",
                "num_tokens": 70,
                "sp_size": 4,
                "hidden_size": 8,
                "new_hidden_size": 24,
            }
        ],
        "softmax": [
            {"arg_type": "llm", "dtype": "float", "batch_size": 2, "head_num": 3, "q_seq_len": 5, "kv_seq_len": 7}
        ],
        "flash_attention": [ATTENTION, {"arg_type": "batch_llm", "q_lens": [1, 2], "cache_lens": [0, 9]}],
    },
}


def test_a_folder_of_xpu_perf_workloads_runs_as_it_is(write, tmp_path, caplog):
    for name, document in FILES.items():
        write(f"workloads/{name}", json.dumps(document))
    lines = [
        "task_name;arg_type;dtype;batch_size;dim_size;add_residual",
        "rms_norm;default;half;3;5;",
        "rms_norm;default;half;3;9;TRUE",
    ]
    write("workloads/norm.csv", "\ufeff" + "\n".join(lines))
    cases = {}
    for job in opbench.plan(suite=tmp_path / "workloads", backend="torch", device="cpu"):
        cases.setdefault(job.op, []).append(job.case)
    products = [(each["dtype"], each["M"], each["K"], each["N"]) for each in cases["matmul"]]
    assert (len(products), products[0], products[-1]) == (9, ("tf32", 1, 8, 16), ("fp16", 17, 8, 24))
    assert cases["softmax"] == [{"rows": 30, "cols": 7, "dtype": "fp32"}]
    assert [(each["rows"], each["cols"]) for each in cases["rms_norm"]] == [(3, 5)]
    (attention,) = cases["flash_attention"]
    assert attention.items() >= {"num_heads": 8, "num_kv_heads": 2, "kv_len": 104, "causal": "bottom_right"}.items()
    (quantised,) = cases["xpu_perf::quant_attention"]
    assert quantised.items() >= {"kv_len": 104, "causal": "bottom_right", "cache_dtype": "int8"}.items()
    assert all(f"since they have {what}" in caplog.text for what in ("add_residual", "a cache_dtype", "a length for"))


def test_quantised_cases_reach_their_tiers_and_no_others_are_added(write):
    attention = ATTENTION | {"dtype": "int8", "cache_dtype": "int8", "dst_dtype": "bfloat16"}
    operands = [["int8", "int4", "int8"], ["float8"] * 3, ["mxfloat4"] * 3]
    product = EXPERTS | {"arg_type": "llm", "new_hidden_size": 16, "dtype.w_dtype.compute_dtype": operands}
    path = write("ops.json", json.dumps({"flash_attention": [attention], "moe_quant_group_gemm": [product]}))
    cases = [job.case for job in opbench.plan(suite=path, backend="torch", device="cpu")]
    assert [case.get("quant_algo") or case["compute_dtype"] for case in cases] == [
        "W4A8",
        "W8A8_FP8",
        "W4A4_MXFP4",
        "int8",
    ]


def test_a_step_of_decoding_has_one_query_unless_it_says_otherwise(write):
    step = {"arg_type": "llm", "attn_mode": "decode", "batch_size.cache_len": [[2, 100]]}
    steps = [step, step | {"cache_dtype": ["bfloat16", "int8"], "head_dim": 64}]
    jobs = opbench.plan(suite=write("ops.json", json.dumps({"flash_attention": steps})), backend="torch", device="cpu")
    assert [(job.case["q_len"], job.case["kv_len"]) for job in jobs] == [(1, 101)] * 3


def test_a_workload_with_nothing_to_run_is_an_error(write):
    path = write("gemm.json", '{"cases": [{"arg_type": "default", "dtype": "int8", "dst_dtype": "bfloat16"}]}')
    with pytest.raises(opbench.BadInput, match="none of its cases"):
        opbench.plan(suite=path)


def test_a_size_that_a_spreadsheet_grouped_is_not_read_as_a_thousandth(write):
    with pytest.raises(opbench.BadInput, match=r"sizes.csv:2: '2.000' could be 2000"):
        opbench.plan(suite=write("sizes.csv", "task_name;M\ngemm;2.000"))


MATRIX = {"dtype": "float16", "batch_size": 4, "dim_size": 6}
TABLE = {"dtype": "float32", "src_batch_size.dst_batch_size": [[4, 4], [4, 9]], "dim_size": 6}
PRODUCT = {"sp_size": 2, "num_tokens": 8, "hidden_size": 32}
TOKENS = {"batch_size": 2, "cache_len": 7, "q_len": 3, "q_head_num.kv_head_num.head_dim": [[4, 2, 8]]}
EXPERTS = {"num_tokens": 9, "hidden_size": 32, "num_experts.topk.ep_size": [[8, 2, 4]]}


def test_its_names_and_keys_reach_our_ops(write):
    int8 = {
        "dtype.w_dtype.compute_dtype.dst_dtype": [["int8", "int8", "int8", "bf16"], ["int8", "int4", "int8", "bf16"]]
    }
    expected = {
        "add": (MATRIX, "aten::add", {"shape": [4, 6], "alpha": 1, "overload": "Tensor", "dtype": "fp16"}),
        "div": (MATRIX, "aten::div", {"shape": [4, 6], "overload": "Tensor"}),
        "cast": (MATRIX, "aten::_to_copy", {"dtype": "fp16", "out_dtype": "fp32"}),
        "reduce_sum": (MATRIX, "aten::sum", {"overload": "dim_IntList", "dim": -1, "keepdim": True}),
        "scatter": (TABLE, "aten::scatter", {"shape": [4, 6], "dim": 0, "overload": "src"}),
        "reduce_max": (MATRIX, "aten::max", {"dim": -1, "keepdim": True}),
        "topk": (MATRIX | {"k": 2}, "aten::topk", {"shape": [4, 6], "k": 2}),
        "rotary_embedding": (TOKENS | {"rope_dim": 4}, "rope", {"batch": 2, "tokens": 3, "partial": 0.5}),
        "store_kv_cache": (
            TOKENS | {"cache_dtype": "int8"},
            "xpu_perf::store_kv_cache",
            {"kv_len": 10, "block_size": 10, "int8_cache": True},
        ),
        "moe_gather": (EXPERTS, "xpu_perf::moe_gather", {"num_experts": 8, "ep_size": 4}),
        "moe_quant_group_gemm": (
            EXPERTS | {"new_hidden_size": 16},
            "grouped_matmul",
            {"experts": 2, "num_tokens": 5, "top_k": 1, "quant_algo": "W8A8_DYNAMIC"},
        ),
        "eqbsa": ({"q_len": 256}, "block_sparse_attention", {"dtype": "fp8", "q_len": 256}),
        "moe_gating_gemm": (PRODUCT | {"num_experts": 5}, "matmul", {"M": 4, "K": 32, "N": 5, "dtype": "fp32"}),
        "quant_matmul": (PRODUCT | int8 | {"new_hidden_size": 8}, "matmul", {"quant_algo": "W8A8", "dtype": "bf16"}),
    }
    document = {op: [{"arg_type": "default", **keys}] for op, (keys, _, _) in expected.items()}
    left_out = []
    path = write("ops.json", json.dumps(document | {"all_reduce": [{"arg_type": "default"}]}))
    jobs = opbench.plan(suite=path, backend="torch", device="cpu", on_left_out=left_out.append)
    for job, (_, op, case) in zip(jobs, expected.values(), strict=True):
        assert (job.op, {key: job.case[key] for key in case}) == (op, case)
    assert [what.removeprefix(f"{path}: ") for what in left_out] == [
        "1 cases of scatter are left out, since they have a dst_batch_size other than their src_batch_size",
        "1 cases of quant_matmul are left out, since they have operands of int8 by int4",
        "all_reduce is left out, since opbench has no such op",
    ]


def test_a_folder_with_an_unknown_op_runs_the_rest_and_exits_4(cli, write):
    for op in ("add", "no_such"):
        write(f"suite/{op}.json", json.dumps({"cases": [MATRIX]}))
    quick = ("--backend", "torch", "--device", "cpu", "--set", "check_only=true", "--set", "hazards=off")
    outcome = cli("run", "--suite", "suite", *quick, "--json")
    assert (outcome.code, [(row["op"], row["status"]) for row in json.loads(outcome.stdout)]) == (
        4,
        [("aten::add", "ok")],
    )
    assert "no_such is left out" in outcome.stderr
    assert cli("run", "--suite", "suite/no_such.json", "--suite", "suite/add.json", "--dry-run").code == 2
