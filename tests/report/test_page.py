"""The HTML report, in headless Chromium."""

import copy
import dataclasses
import re
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import memopt
from memopt.report.trace import Trace
from memopt.sizes import format_bytes, parse_bytes

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

CHARTS = ("eager", "memopt", "arena", "curve")
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
RELEASED = Path(__file__).parents[1] / "released" / "files" / "report.json"

CUT_OFF = """[...document.querySelectorAll("main *, #tip")].filter((each) => {
  const box = each.getBoundingClientRect();
  const spills = each.clientWidth && each.scrollWidth > each.clientWidth + 1;
  return box.width && (box.left < 0 || box.right > 390 || spills);
}).map((each) => each.outerHTML.slice(0, 80))"""
LINES = """cells => Math.max(...[...document.querySelectorAll(cells)].map((each) => {
  const text = document.createRange();
  text.selectNodeContents(each);
  return text.getClientRects().length;
}))"""
COLOURED_PIXELS = """id => {
  const canvas = document.getElementById(id);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((value, i) => i % 4 == 0 && Math.abs(value - data[i + 2]) > 60).length;
}"""


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The page may raise no error, and ask for nothing but itself."""
    pages, errors, requests = [], [], set()
    file = tmp_path / "report.html"

    def open_report(report, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "readback" in said.text or errors.append(said.text))
        page.on("request", lambda request: requests.add(request.url))
        page.set_default_timeout(20_000)
        report.save(file)
        page.goto(file.as_uri())
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not errors and requests == {file.as_uri()}


@pytest.fixture(scope="module")
def capped():
    """Of a job that needs the host, and whose head runs in tiles."""

    class Head(nn.Sequential):
        def forward(self, x):
            return nn.functional.cross_entropy(super().forward(x), x.argmax(1))

    with torch.device("meta"):
        model = Head(nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 1 << 15))
    return memopt.profile(model, (1 << 14, 2048), memory="1.25GiB", card="T4")


def chart(page, name, expression):
    return page.evaluate(f"(c => {expression})(Chart.all.find(c => c.canvas.id == '{name}'))")


def pixel(page, name, x, y):
    return chart(page, name, f"({{x: c.x({x}), y: c.y({y})}})")


def middle_of(page, tensor):
    return pixel(page, "arena", (tensor.start + tensor.stop) / 2, tensor.offset + tensor.nbytes / 2)


def hover_tensor(page, tensor):
    page.hover("#arena", position=middle_of(page, tensor))
    return page.inner_text("#tip")


def column(page, number):
    return page.locator(f"#modules td:nth-child({number})").all_inner_texts()


def test_every_chart_is_drawn(show, report):
    page = show(report)
    for name in CHARTS:
        assert page.evaluate(COLOURED_PIXELS, name) > 100, name
        titles = chart(page, name, "[c.xAxis.title, c.yAxis.title]")
        assert all(titles) and set(titles) < set(chart(page, name, "c.labels.map(l => l.text)"))
    keys = {tensor.key for tensor in report.memopt.trace.tensors if tensor.key}
    assert set(page.locator("#keys span").all_inner_texts()) == keys


def test_names_are_text_and_show_on_hover(show, report, hostile_name):
    page = show(dataclasses.replace(report, model=hostile_name, notes=(hostile_name,)))
    placed = (tensor for tensor in report.memopt.trace.tensors if tensor.key)
    tensor = max(placed, key=lambda each: each.nbytes * (each.stop - each.start))
    tip = hover_tensor(page, tensor)
    assert tip.startswith(report.modules[tensor.module].path) and tensor.key in tip
    for place in ("#tip", "#modules", "#peaks", "#notes", "h1"):
        assert hostile_name in page.inner_text(place)
    assert page.locator("img").count() == 0 and page.evaluate("window.injected") is None


def test_the_module_table_sorts_filters_and_sums(show, report):
    page = show(report)
    for descending in (True, False):
        page.click("#modules th >> text=parameters")
        sizes = [parse_bytes(cell) or 0 for cell in column(page, 3)]
        assert sizes == sorted(sizes, reverse=descending) and bool(sizes[0]) == descending
    page.fill("#filter", "batchnorm")
    assert column(page, 2) == ["BatchNorm2d"] * 6
    page.check("#by-type")
    assert (column(page, 1), column(page, 3)) == (["6 modules"], [f"{6 * 2 * 16 * 4} B"])


def test_the_module_table_says_what_it_holds_and_follows_its_controls(show, report):
    page = show(report)
    page.fill("#filter", "  whole model ")
    assert (column(page, 1), column(page, 3)) == (["Sequential (the whole model)"], ["0 B"])
    page.fill("#filter", "<b>lstm")
    assert not column(page, 1) and 'No module matches "<b>lstm"' in page.inner_text("#modules")

    page.fill("#filter", "conv2d")
    page.check("#by-type")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("#modules td >> text=7 modules")
    assert page.input_value("#filter") == "conv2d" and column(page, 2) == ["Conv2d"]


def test_each_points_budget_selects_its_plan(show, convnet):
    model, shape = convnet[:3].cpu(), (16, 3, 32, 32)
    report = memopt.profile(model, shape)
    page = show(report)
    assert len(report.tradeoffs) >= 3
    assert "eager, measured" in chart(page, "curve", "c.labels.map(l => l.text)")
    for point in report.tradeoffs:
        time = 1e3 * report.memopt.seconds * point.time
        page.hover("#curve", position=pixel(page, "curve", point.nbytes, time))
        (shown,) = re.findall(r"budget=\S+", tip := page.inner_text("#tip"))
        twin = eval(
            f"memopt.optimize(model, shape, {shown})",
            globals(),
            locals() | {"model": copy.deepcopy(model)},
        )
        (plan,) = memopt.status(twin).plans
        assert plan.peak_bytes == point.nbytes and format_bytes(plan.peak_bytes) in tip
        assert shown in page.inner_text("#budgets")


def test_the_whole_job_leads(show, report, capped):
    page = show(capped)
    lead = page.inner_text("main").partition("One step")[0]
    assert "eager does not fit" in lead and "memopt fits" in lead and "left out" not in lead
    assert page.inner_text("#verdict code") == capped.job.verdict.advice
    state = page.locator("#job tr", has_text="optimizer state").locator("td").all_inner_texts()
    assert "and on the host" in lead and state[3] == format_bytes(capped.job.host.optimizer_state)
    assert "parameters" not in page.inner_text("#summary")  # most are not on the card
    assert re.search(r"tiled\s+Linear.* runs in \d+ tiles", page.inner_text("#decisions"))
    assert "eager" in chart(page, "curve", "c.labels.map(l => l.text)")
    assert not show(report).inner_text("#caveats")


def test_slices_are_named_and_too_small_a_budget_is_not_offered(show, monkeypatch):
    class Attention(nn.Linear):
        def forward(self, x):
            heads = super().forward(x)
            shared = heads[:, :1]
            attend = nn.functional.scaled_dot_product_attention
            return attend(heads, shared, shared, enable_gqa=True).sum()

    monkeypatch.setattr("memopt.report.profiling._QUICK_CURVE", 0)
    monkeypatch.setattr("memopt.plan.frontier._CRAMPED", 0)  # or a loop over tiles would serve
    model = Attention(64, 64, device="meta")
    page = show(memopt.profile(model, (16, 8, 4096, 64), budget="1MiB", card="H100"))
    assert re.search(r"sliced\s+flash_attention_backward.* slices", page.inner_text("#decisions"))
    assert re.findall(r"budget=\S+", page.inner_text("#budgets")) == ['budget="min"']


def test_a_report_of_the_first_format_shows(show):
    page = show(memopt.Report.load(RELEASED))
    assert "optimizer state" in page.inner_text("#job") and "again" in page.inner_text("main")
    assert all(page.evaluate(COLOURED_PIXELS, name) > 100 for name in ("eager", "curve"))


def test_hovering_marks_the_others_in_a_buffer(show, report):
    page = show(report)
    placed = sorted((t for t in report.memopt.trace.tensors if t.key), key=lambda t: -t.nbytes)
    homes = [(t.key, t.offset) for t in placed]
    tensor, mate, *more = (
        t for t in placed if (t.key, t.offset) == max(homes[:20], key=homes.count)
    )
    stranger = next(
        t
        for t in placed
        if t.offset >= tensor.offset + tensor.nbytes or t.offset + t.nbytes <= tensor.offset
    )

    def opacity(each):
        at = middle_of(page, each)
        return chart(page, "arena", f"c.pen.getImageData({at['x']}, {at['y']}, 1, 1).data[3]")

    assert opacity(stranger) == 255
    assert f"{1 + len(more)} other tensor" in hover_tensor(page, tensor)
    assert opacity(mate) == 255 > opacity(stranger)


def test_hover_snaps_to_the_peak(show, report):
    page, trace = show(repeated(report, 3)), repeated(report, 3).eager.trace
    at = pixel(page, "eager", trace.peak_step + 0.5, trace.peak / 2)
    for miss, snaps in ((9, True), (-9, True), (40, False)):
        page.hover("#eager", position=at | {"x": at["x"] + miss})
        assert (f"{format_bytes(trace.peak)}, the peak" in page.inner_text("#tip")) == snaps


def test_charts_work_by_keyboard(show, report):
    page, peak = show(report), report.eager.trace.peak_step

    def tip_after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.inner_text("#tip") if page.is_visible("#tip") else ""

    assert "this plan" in tip_after("Tab") and "budget=" in tip_after("Home")
    page.focus("#eager")
    assert f"step {peak + 1}:" in tip_after("ArrowRight") and "the peak" in tip_after("p")
    assert "step 0:" in tip_after("+", "+", "Home")
    assert chart(page, "eager", "c.xAxis.range") == [0, len(report.eager.trace.steps) / 4]
    assert not tip_after("Escape") and not chart(page, "eager", "c.xAxis.zoomed")
    first = tip_after("Tab", "Tab")
    assert "in its buffer" in first and {tip_after("ArrowUp"), tip_after("ArrowDown")} != {first}


def test_charts_work_by_touch(show, report):
    page, trace = show(report, **PHONE), report.eager.trace
    page.tap("#eager", position=pixel(page, "eager", trace.peak_step, trace.peak / 2))
    assert page.is_visible("#tip") and "the peak" in page.inner_text("#tip")
    assert not page.evaluate(CUT_OFF)

    box, finger = page.locator("#eager").bounding_box(), page.context.new_cdp_session(page)
    for kind, xs in (("Start", [120]), ("Move", [160]), ("Move", [220]), ("End", [])):
        page.wait_for_timeout(200)  # after a flick, Chromium would swallow the next tap
        points = [{"x": x, "y": box["y"] + 100} for x in xs]
        finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_selector("#eager + button")
    assert chart(page, "eager", "c.xAxis.zoomed")
    page.tap("#eager + button")
    page.wait_for_selector("#eager + button", state="hidden")
    assert not chart(page, "eager", "c.xAxis.zoomed") and not page.is_visible("#tip")


def test_nothing_is_cut_or_left_out_on_a_phone(show, report, capped):
    slow = dataclasses.replace(report, memopt=dataclasses.replace(report.memopt, seconds=123.0))
    for each in (slow, capped):  # its times are long to write
        page = show(each, **PHONE)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert not page.evaluate(CUT_OFF)
        assert page.evaluate(LINES, "#budgets td:first-child") == 1
        # A label that would cover another is not drawn.
        labels = page.evaluate("Chart.all.map(c => c.labels.map(l => l.text).join('|'))")
        assert all("backward" in drawn and "|peak " in drawn for drawn in labels[:2])
        assert "this plan" in labels[-1] and "eager" in labels[-1]
        assert all(drawn.count("|") >= 6 for drawn in labels)


def repeated(report, times):
    """The report of a network that is so many of this one in a row."""
    count = len(report.modules)

    def longer(side):
        trace, length = side.trace, len(side.trace.steps)
        steps = [s._replace(module=s.module + n * count) for n in range(times) for s in trace.steps]
        tensors = [
            t._replace(
                module=t.module + n * count, start=t.start + n * length, stop=t.stop + n * length
            )
            for n in range(times)
            for t in trace.tensors
        ]
        return dataclasses.replace(side, trace=Trace(tuple(steps), tuple(tensors), trace.boundary))

    rows = [row._replace(path=f"{n}.{row.path}") for n in range(times) for row in report.modules]
    sides = {"eager": longer(report.eager), "memopt": longer(report.memopt)}
    return dataclasses.replace(report, modules=tuple(rows), **sides)


def test_twelve_hundred_layers_stay_usable(show, report):
    deep = repeated(report, 200)
    page = show(deep)
    assert page.evaluate("document.querySelectorAll('*').length") < 2000
    page.click("#modules .more")
    assert len(column(page, 1)) == 60

    page.hover("#arena", position={"x": 500, "y": 100})
    page.mouse.down()
    page.hover("#arena", position={"x": 510, "y": 100})
    page.mouse.up()
    ranges = "Chart.all.map((chart) => chart.xAxis.range)"
    _, (low, high), arena, _ = page.evaluate(ranges)
    assert arena == [low, high] and high - low < len(deep.memopt.trace.steps) / 50
    inside = (t for t in deep.memopt.trace.tensors if t.key and low < t.start < t.stop < high)
    tensor = max(inside, key=lambda each: each.nbytes)
    assert hover_tensor(page, tensor).startswith(deep.modules[tensor.module].path)

    offsets = "Chart.all[2].yAxis.range[1] - Chart.all[2].yAxis.range[0]"
    before = page.evaluate(offsets)
    page.mouse.down()
    page.hover("#arena", position={"x": 600, "y": 20})
    page.mouse.up()
    assert page.evaluate(offsets) < before
    page.dblclick("#arena")
    assert page.evaluate(offsets) == before
    assert page.evaluate(ranges)[2] == [0, len(deep.memopt.trace.steps)]


def test_a_report_with_no_arena_and_no_measurements(show, mlp):
    page = show(memopt.profile(mlp, (64, 64), sharing="none", mode="inference", measure=False))
    assert "no arena" in page.inner_text("#arena-caption")
    assert "measured" not in page.inner_text("#summary") and not page.inner_text("#caveats")


def test_a_job_without_an_optimizer_says_so(show, mlp):
    report = memopt.profile(mlp[0], (8, 64), measure=False)
    assert "state is left out" in show(report).inner_text("#caveats")
    assert "state is left out" in str(report)
