"""The page in a browser. Loading it is what takes time, so most tests share one page at each width."""

import math
import shutil
from pathlib import Path

import pytest
from attrs import evolve
from playwright.sync_api import expect, sync_playwright

import opbench
from opbench_report_html import write_html
from support.report_page import (
    DESKTOP,
    PHONE,
    column,
    facts,
    filtered,
    is_within_window,
    open_line,
    opened,
    plot,
    reset,
    section,
    traces,
)
from support.report_rows import COMMITS, HOSTILE, LENGTHS, write_runs
from support.results import many_ops, row, write_run

GPU_RUN = Path(__file__).parents[1] / "compatibility/format_1/gpu_run"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium"
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    runs = write_runs(tmp_path_factory.mktemp("page"))
    opbench.report(runs, runs, formats="html", keys={"peak_bw": 9000})
    return runs


@pytest.fixture(scope="module")
def shared_pages(browser, folder):
    with opened(browser, folder, DESKTOP) as desktop, opened(browser, folder, PHONE) as phone:
        yield {"desktop": desktop, "phone": phone}


@pytest.fixture
def page(shared_pages):
    return reset(shared_pages["desktop"])


@pytest.fixture(params=["desktop", "phone"])
def any_page(shared_pages, request):
    return reset(shared_pages[request.param])


@pytest.fixture
def large_page(browser, tmp_path):
    one = row()
    many = [
        evolve(one, backend=f"b{index % 4}", resolved_backend=None, case={"rows": index // 4})
        for index in range(10_000)
    ]
    opbench.report(write_run(tmp_path / "run", many), tmp_path, formats="html")
    with opened(browser, tmp_path) as page:
        yield page


def test_the_summary_names_the_fastest_backend_and_sorts_and_filters(page):
    summary = section(page, "Fastest backends")
    summary.get_by_placeholder("Filter").fill("attention BF16")
    expect(column(summary, "fastest correct")).to_have_text(["triton"] * 3)
    for order in (["64.00 µs", "256.0 µs", "1.024 ms"], ["1.024 ms", "256.0 µs", "64.00 µs"]):
        summary.get_by_role("button", name="time").click()
        expect(column(summary, "time")).to_have_text(order)


def test_an_op_has_curves_with_intervals_and_a_table_for_each_series(page):
    op = section(page, "attention")
    latency = traces(plot(op, "Latency"))
    assert list(latency) == ["torch · dtype=bf16", "triton · dtype=bf16", "torch · dtype=fp8"]
    assert (latency["triton · dtype=bf16"]["x"], latency["triton · dtype=bf16"]["y"]) == ([*LENGTHS], [64, 256, 1024])
    assert latency["torch · dtype=bf16"]["error_y"]["array"] == pytest.approx([0.0375 * each for each in LENGTHS])
    assert traces(plot(op, "MFU"))["torch · dtype=bf16"]["y"] == pytest.approx(
        [50 / each for each in LENGTHS], rel=1e-4
    )
    op.locator("summary", has_text="triton").click()
    expect(column(op.locator("details[open]"), "rows")).to_have_text([str(each) for each in LENGTHS])


def test_charts_have_hover_and_legends_that_toggle(page):
    chart = plot(section(page, "attention"), "Latency")
    chart.locator(".scatterlayer .trace").nth(1).locator(".point").nth(1).hover(force=True)
    expect(chart.locator(".hoverlayer")).to_contain_text("speedup 2.00×")
    chart.locator("..").get_by_role("button", name="dtype=fp8").click()
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)


def test_choices_change_what_is_drawn(page):
    op = section(page, "attention")
    op.locator("select[name='key.dtype']").select_option("fp8")
    op.locator("select[name=show]").select_option("GB/s")
    assert traces(plot(op, "GB/s"))["torch"]["y"] == pytest.approx([600e3 / each for each in LENGTHS], rel=1e-4)
    op.locator("select[name=against]").select_option("each case")
    assert {each["type"] for each in traces(plot(op, "GB/s")).values()} == {"bar"}


def test_sparsity_curves_and_speed_against_error(page):
    op = section(page, "sparse")
    assert [each["x"] for each in traces(plot(op, "Latency against sparsity")).values()] == [[0.5, 0.9]] * 3
    tier = traces(plot(op, "Speed against error"))["torch · bf16 sparsity 0.9"]
    assert (tier["x"], tier["y"]) == ([0.9] * 3, [5] * 3)


def test_the_roofline_and_where_its_peaks_came_from(page):
    roofs = [
        each
        for each in plot(page.locator("main"), "Roofline of GPU A").evaluate("plot => plot.data")
        if each["name"] == "peak"
    ]
    assert sorted((round(each["x"][1]), each["y"][1]) for each in roofs) == [(89, 800), (178, 1600)]
    expect(column(filtered(page, "Peaks", "device=A"), "where it came from")).to_have_text(
        ["measured", "measured", "given to the report"]
    )
    expect(section(page, "Runs")).to_contain_text("GPU A: torch 2.11")


def test_names_reasons_and_commands_stay_text(page):
    failures = filtered(page, "Failures", "status=crash")
    expect(column(failures, "reason")).to_have_text([HOSTILE])
    assert facts(open_line(failures))["reason"] == HOSTILE
    details = open_line(filtered(page, "All rows", "__proto__=1"))
    expect(column(details, "kernel")).to_have_text([HOSTILE])
    expect(details.locator(".xtick text").first).to_have_text(HOSTILE)
    assert facts(details)["config"] == f"{HOSTILE}=1"
    expect(section(page, "Runs")).to_contain_text(f"opbench run {HOSTILE}")
    expect(section(page, HOSTILE).locator(".legend button").first).to_contain_text(HOSTILE)
    assert page.evaluate("[window.owned ?? 0, document.querySelectorAll('img, main a').length]") == [0, 0]


def test_a_large_report_keeps_the_page_small_and_every_row_within_reach(large_page):
    expect(section(large_page, "rms_norm")).to_contain_text("A sample of the 10,000 rows")
    everything = section(large_page, "All rows")
    everything.get_by_placeholder("Filter").fill("rows=2499 b3")
    expect(everything.locator("tbody tr")).to_have_count(1)
    assert large_page.evaluate("document.querySelectorAll('*').length") < 30_000


def test_a_filtered_page_names_the_true_leaders_and_the_limits(browser, tmp_path):
    slow = row(150, backend="k", limits={"gapped": "refused: too odd"}, settings={"hazards": False})
    run = write_run(tmp_path / "run", [row(100), row(100, backend="twin"), slow])
    opbench.report(run, tmp_path, formats="html", only=["backend=k"])
    with opened(browser, tmp_path) as page:
        expect(page.locator("header")).to_contain_text("Filtered by backend=k")
        expect(page.locator(".tiles")).to_contain_text("0rows fully checked and correct1passed without the full check")
        expect(section(page, "Fastest backends")).to_contain_text("torch = twin")
        assert facts(open_line(section(page, "Limits")))["gapped"] == "refused: too odd"
        assert facts(open_line(section(page, "Fastest backends")))["backend"] == "torch"


def test_many_ops_have_a_matrix_that_filters_by_verdict(browser, tmp_path):
    opbench.report(write_run(tmp_path / "run", many_ops()), tmp_path, formats="html")
    with opened(browser, tmp_path) as page:
        assert page.locator("nav a.op").all_inner_texts() == ["timed"]
        assert column(section(page, "Totals"), "verdict").all_inner_texts()[:3] == ["wrong", "on CPU", "missing"]
        matrix = section(page, "Ops by dtype: fwd, torch, GPU A")
        matrix.get_by_label("Filter").fill("wrong")
        assert matrix.locator("tbody td[data-title]").all_inner_texts() == ["mixed", "wrong", "missing"]
        assert matrix.locator(".bad").all_inner_texts() == ["wrong"]
        assert column(open_line(matrix), "status").all_inner_texts() == ["mismatch", "ok", "unsupported"]
        matrix.get_by_label("Filter").first.fill("bf16=ok")
        assert column(matrix, "op").all_inner_texts() == ["timed"]
        matrix.get_by_label("Filter").fill("")
        column(matrix, "op").last.scroll_into_view_if_needed()
        expect(matrix.get_by_role("button", name="bf16", exact=True)).to_be_in_viewport()
        page.set_viewport_size(PHONE["viewport"])
        assert is_within_window(matrix.locator("td"))


def test_a_row_opens_to_all_that_is_known_of_it(any_page):
    rows = filtered(any_page, "All rows", "matmul triton M=8")
    assert [column(rows, title).inner_text() for title in ("time", "launch", "eager")] == [
        "20.00 µs",
        "55.00 µs",
        "61.00 µs",
    ]
    details = open_line(rows)
    known = facts(details)
    assert (
        known.items()
        >= {
            "kernel": "20.00 µs (95%: 19.98 µs to 20.02 µs)",
            "launch": "55.00 µs on the host",
            "eager": "61.00 µs a call in a plain loop",
            "gapped": "refused: needs contiguous rows",
            "config": "BLOCK=64",
            "id": "run-3",
            "commit": COMMITS[-1],
            "command": f"opbench run {HOSTILE}",
            "compute peak": "800.0 TFLOP/s (measured)",
            "memory peak": "9,000 GB/s (given to the report)",
        }.items()
    )
    assert "seed=0" in known["settings"]
    assert [column(details, title).inner_text() for title in ("kernel", "grid", "registers")] == [
        "gemm<64>",
        "4×2",
        "96",
    ]
    details.get_by_text("9 samples").click()
    expect(details).to_contain_text("19.98 19.985 19.99 19.995 20 20.005")
    assert is_within_window(details.locator("dd, td[data-title], .plot"))


def test_failures_that_share_a_reason_open_to_each_row_and_its_mismatch(any_page):
    failures = filtered(any_page, "Failures", "M=512")
    expect(column(failures, "cases")).to_have_text(["M=64, and 1 more"])
    assert is_within_window(column(failures, "reason"))
    members = open_line(failures)
    expect(column(members, "reason")).to_have_text([f"wrong on gaps\nrerun with M={size}" for size in (64, 512)])
    known = facts(open_line(members))
    found = [known[name] for name in ("place", "first at", "absolute error")]
    assert found == ["the last column", "[0, 63]", "at most 5.0e-1"]


def test_flags_and_passed_peaks_are_explained_in_place(any_page):
    rows = filtered(any_page, "All rows", "host_bound")
    assert is_within_window(rows.locator(".flag"))
    expect(column(rows, "MFU")).to_have_text(["≥100%"])
    expect(rows.locator(".explained")).to_contain_text("host_bound: launching takes longer")
    rows.locator(".flag", has_text="host_bound").click()
    known = facts(rows.locator(".opened"))
    assert known["host_bound"].startswith("launching takes longer")
    assert known["MFU"] == "MFU stops at 100%: this row reached 250.0% of the peak."


def test_filters_match_keys_that_no_column_shows_and_compare_figures(any_page):
    expected = {
        "matmul H200": 8,
        "matmul K=768": 8,
        "M=8": 2,
        "m=8,64": 4,
        "M >= 512": 4,
        "matmul ok": 6,
        "matmul status!=ok": 2,
        "matmul 8": 2,
        "speedup<1": 1,
        "matmul time>1ms": 2,
        "matmul mfu>=100%": 1,
        "matmul BLOCK=64": 4,
        "BLOCK=6": 0,
        "device=H200 backend=torch": 4,
        "matmul M=": 8,
        "([": 0,
    }
    assert section(any_page, "All rows").evaluate(
        """(section, queries) => queries.map((query) => {
            Object.assign(section.querySelector("input"), { value: query }).dispatchEvent(new Event("input"));
            return [query, section.querySelectorAll("tbody tr").length];
        })""",
        list(expected),
    ) == [list(pair) for pair in expected.items()]


def test_a_link_opened_afresh_lands_on_its_op_with_the_menus_as_they_were(any_page):
    op = section(any_page, "sparse")
    chosen = {"against": "sparsity", "show": "GB/s", "key.rows": "512"}
    for name, label in chosen.items():
        op.locator(f"select[name='{name}']").select_option(label)
    link = any_page.url
    assert link.endswith("#op=sparse&against=sparsity&show=gbps&key.rows=512")
    any_page.goto("about:blank")
    any_page.goto(link)
    expect(plot(op, "GB/s")).to_be_attached()
    assert {name: op.locator(f"select[name='{name}'] :checked").text_content() for name in chosen} == chosen
    assert 0 <= op.bounding_box()["y"] <= 60


def test_a_link_from_another_report_keeps_the_choices_that_apply(page):
    page.evaluate("location.hash = '#op=attention&against=gone&show=gone&key.dtype=fp8&key.gone=1'")
    op = page.locator("[id='op=attention']")
    expect(op.locator("select :checked")).to_have_text(["rows", "MFU", "fp8"])


def test_the_keyboard_keeps_its_place(any_page):
    menu = section(any_page, "attention").locator("select[name='key.dtype']")
    menu.focus()
    for expected in ("bf16", "fp8"):
        any_page.keyboard.press("ArrowDown")
        expect(menu.locator(":checked")).to_have_text(expected)
    expect(menu).to_be_focused()
    rows = section(any_page, "All rows")
    for button in (rows.get_by_role("button", name="Next"), rows.get_by_label("Details").first):
        button.press("Enter")
        expect(button).to_be_focused()
    expect(rows.locator(".opened")).to_have_count(1)


def test_failed_cases_break_a_curve_and_are_marked(any_page):
    op = section(any_page, "matmul")
    chart = plot(op, "Latency")
    drawn = traces(chart)
    assert drawn["triton {BLOCK=64}"]["y"] == [20, None, None, 9000]
    assert drawn["triton {BLOCK=64}: no figure"]["x"] == [64, 512]
    assert (
        chart.locator(".js-line").evaluate_all("lines => lines.filter((line) => line.getTotalLength() > 1).length") == 1
    )
    op.locator("select[name=against]").select_option("each case")
    assert len(traces(plot(op, "Latency"))["triton {BLOCK=64}: no figure"]["y"]) == 2


def test_one_click_hides_a_backend_in_every_chart(any_page):
    op = section(any_page, "attention")
    expect(plot(op, "MFU")).to_be_attached()
    op.get_by_role("button", name="torch", exact=True).first.click()
    op.locator("select[name=show]").select_option("GB/s")
    for chart in (plot(op, "Latency"), plot(op, "GB/s")):
        assert [name for name, each in traces(chart).items() if each["visible"]] == ["triton · dtype=bf16"]
    assert not traces(plot(any_page.locator("main"), "Roofline of GPU A"))["torch"]["visible"]


def test_a_swipe_on_a_chart_scrolls_a_phone_and_does_not_zoom(shared_pages):
    page = reset(shared_pages["phone"])
    chart = plot(section(page, "attention"), "Latency")
    state = "plot => [scrollY, plot.layout.xaxis.range, plot.layout.yaxis.range]"
    (top, *ranges), box = chart.evaluate(state), chart.bounding_box()
    touch = page.context.new_cdp_session(page)
    for kind, offset in (("touchStart", 0), ("touchMove", 40), ("touchMove", 80), ("touchMove", 120)):
        point = {"x": box["x"] + 200 - offset / 4, "y": box["y"] + 200 - offset}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    page.wait_for_function("top => scrollY > top", arg=top)
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
    assert chart.evaluate(state)[1:] == ranges


def test_history_names_the_commit_where_each_job_changed(any_page):
    history = filtered(any_page, "History", "matmul triton")
    assert column(history, "change").all_inner_texts() == ["broken", "broken", "regressed", "none found"]
    assert column(history, "at commit").all_inner_texts() == [COMMITS[3][:8], COMMITS[3][:8], COMMITS[2][:8], ""]
    trend = open_line(filtered(any_page, "History", "regressed"))
    assert plot(trend, "Time by commit").evaluate("plot => plot.data[0].y") == [6000, 6000, 9000, 9000]
    assert column(trend, "by").all_inner_texts() == ["+0.0%", "+50.0%", "+0.0%", ""]


def test_print_has_every_row_and_chart_within_the_paper(page):
    page.set_viewport_size({"width": 718, "height": 1000})
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    try:
        assert page.locator("#rows tbody tr").count() == 26
        assert page.locator(".waiting, .plot:not(.js-plotly-plot)").count() == 0
        assert is_within_window(page.locator("td, .main-svg"))
    finally:
        page.emulate_media(media="screen")
        page.set_viewport_size(DESKTOP["viewport"])
        page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("#rows tbody tr").count() == 25
    sizes = "plots => plots.map((plot) => Math.abs(plot.clientWidth - plot.querySelector('svg').clientWidth))"
    assert max(page.locator(".plot").evaluate_all(sizes)) <= 1


def test_a_stored_gpu_run_opens_and_fits_both_widths(browser, tmp_path):
    opbench.report(GPU_RUN, tmp_path, formats="html")
    with opened(browser, tmp_path) as page:
        details = open_line(filtered(page, "All rows", "rms_norm bwd triton"))
        assert (facts(details)["launch"], facts(details)["commit"]) == ("506.0 µs on the host", "not recorded")
        for device in (DESKTOP, PHONE):
            page.set_viewport_size(device["viewport"])
            assert is_within_window(page.locator("td, dd"))


def test_rows_without_a_run_or_with_figures_that_are_not_finite_are_written(tmp_path):
    usual = row(settings={"peak_flops": {"bf16": 900}})
    odd = evolve(usual.timing, samples_us=(1e300, math.nan), max_us=math.inf)
    write_html([evolve(usual, timing=odd, check=evolve(usual.check, max_abs_error=math.nan))], tmp_path)
    details = (tmp_path / "report.html").read_text().partition('id="details"')[2].partition("</script>")[0]
    assert ('"inf"' in details, '"nan"' in details) == (True, True)
