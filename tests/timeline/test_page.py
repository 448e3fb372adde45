"""The HTML page, driven in headless Chromium."""

import io
import shutil

import pytest

from tests.timeline.samples import KINETO, LOG, NCCL, TILE_TRACE_V1, Job, chrome, kernel, report_of
from tilewire.timeline import analyze

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

# Where on the screen a row is, at a time in microseconds, and the name of the colour drawn there.
PROBE = """([title, us]) => {
  timeline.draw();
  const row = timeline.rows.find((row) => row.title === title);
  const x = GUTTER + (us * 1000 - timeline.start) * timeline.pixelsPerNs;
  const y = row.top - timeline.scroller.scrollTop + 2;
  const pixel = timeline.context.getImageData(x, y, 1, 1).data;
  const hex = "#" + [...pixel.slice(0, 3)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  const colour = Object.keys(LEGEND).find((kind) => pixel[3] === 255 && timeline.colour(kind) === hex);
  const box = canvas.getBoundingClientRect();
  return { at: [box.left + x, box.top + y], colour };
}"""
# The mean opacity of a row's pixels.
INK = """(title) => {
  timeline.draw();
  const row = timeline.rows.find((row) => row.title === title);
  const { data } = timeline.context.getImageData(GUTTER, row.top + 2, canvas.width - GUTTER, 1);
  return data.reduce((sum, byte, index) => sum + (index % 4 === 3) * byte, 0) / 255 / (data.length / 4);
}"""
CUT_OFF = """() => [...document.querySelectorAll("td, th, p, h2, button")]
  .filter((n) => n.scrollWidth > n.clientWidth + 1 || n.getBoundingClientRect().right > innerWidth)
  .map((node) => node.textContent)"""
COUNT_DRAWING = """() => {
  let calls = 0;
  for (const method of ["fillRect", "fillText", "clearRect", "drawImage"]) {
    timeline.context[method] = () => calls++;
  }
  timeline.draw();
  return calls;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report. The test fails if the page logs an error or asks for anything but itself."""
    page = browser.new_page(viewport={"width": 1200, "height": 800})
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    path = tmp_path / "page.html"

    def open_report(report):
        report.write_html(path)
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert (problems, requests) == ([], [path.as_uri()])


def colours(page, row, *times):
    return [page.evaluate(PROBE, [row, time]).get("colour") for time in times]


def point(page, row, time):
    return page.evaluate(PROBE, [row, time])["at"]


def cells(page, table, column):
    """A column of the table under the heading that starts with `table`."""
    return page.locator(f"h3:has-text('{table}') + .box td:nth-child({column})").all_inner_texts()


def view_us(page):
    return page.evaluate("[timeline.start / 1000, timeline.end / 1000]")


def test_kernels_and_marks_are_drawn_where_they_belong(open_page):
    page = open_page(report_of(KINETO))
    times = (25, 75, 130, 180)
    assert colours(page, "stream 7", *times) == ["compute", "compute", None, None]
    assert colours(page, "stream 8", *times) == [None, "comm", "comm", None]
    assert colours(page, "hidden communication", *times) == [None, "hidden", None, None]
    assert colours(page, "exposed communication", *times) == [None, None, "exposed", None]
    assert colours(page, "kernels overlap", *times) == [None, "concurrent", None, None]
    page.fill("#search", "RELU")
    assert colours(page, "stream 7", 25, 205) == [None, "compute"]


def test_zooming_moving_and_pointing(open_page):
    page = open_page(report_of(KINETO, why=True))
    x, y = page.evaluate(PROBE, ["stream 8", 130])["at"]
    page.mouse.move(x, y)
    assert page.inner_text("#tooltip") == f"{NCCL}\ncommunication, stream 8\n110 µs, from 50 µs"

    page.mouse.wheel(0, -400)
    page.wait_for_function("() => timeline.end - timeline.start < 100000")
    assert page.evaluate(PROBE, ["stream 8", 130])["at"][0] == pytest.approx(x, abs=5)
    start, end = view_us(page)
    page.mouse.down()
    page.mouse.move(x - 100, y)
    page.mouse.up()
    assert view_us(page)[0] - start == pytest.approx(view_us(page)[1] - end)
    assert view_us(page)[0] > start

    page.keyboard.press("0")
    assert view_us(page) == [0, 210.5]
    page.locator("tr[tabindex]").first.click()
    assert view_us(page) == [85, 175]


def test_the_tables_work_from_the_keyboard(open_page):
    page = open_page(report_of(KINETO))
    page.locator("tr[tabindex]").first.focus()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#selected-facts").startswith("idle, until this kernel\n40 µs, from 160 µs")


def test_names_stay_text(open_page):
    name = "</script><!--<script><img src=x onerror=console.error(1)>$data\u2028&amp;"
    header = {"deviceProperties": [{"id": 0, "name": name}]}
    page = open_page(report_of(chrome(kernel(name, 0, 9), kernel("k", 0, 1, cat=name), **header)))
    page.mouse.click(*point(page, "stream 7", 4))
    page.wait_for_selector("td")
    for selector in ("#tooltip", "h2", "td:has-text('onerror')", "#selection"):
        assert name in page.text_content(selector)
    assert page.locator("img").count() == 0


REDUCE = "void at::native::reduce_kernel<512, 1, at::native::(anonymous namespace)::Mean<float>>(float*)"
RSQRT = "rsqrt_kernel"
# Each short kernel is a tenth of a pixel wide, and touches a long one.
CROWDED = chrome(
    *(
        kernel(name, 1000 * n + start, length)
        for n in range(10)
        for name, start, length in (("gemm", 0, 500), (RSQRT, 500, 1), (REDUCE, 501, 499))
    )
)


def test_a_name_matches_however_it_was_pasted(open_page):
    page = open_page(report_of(CROWDED))
    expected = {
        **dict.fromkeys(
            ("at::native::reduce_kernel", " reduce_kernel\t", REDUCE, f'"{REDUCE}"'), "10 matches"
        ),
        **dict.fromkeys(("void reduce_kernel<512,1, Mean", f"{REDUCE[:40]}..."), "10 matches"),
        REDUCE.replace("(anonymous namespace)", "<unnamed>"): "10 matches",
        "void at::native::reduce_kernel<(int)512>(T1)": "10 matches of reduce_kernel",
        "_kernel": "20 matches",
        "softmax": "No match",
        " ": "",
    }
    found = {}
    for query in expected:
        page.fill("#search", query)
        found[query] = page.inner_text("#matches")
    assert found == expected


def test_a_search_filters_the_tables_and_steps_through_its_matches(open_page):
    page = open_page(report_of(CROWDED))
    page.locator("#search").press_sequentially("rsqrt")
    assert cells(page, "Kernels", 11) == [RSQRT]
    for key, count, start in (
        ("Enter", 1, 500),
        ("Enter", 2, 1500),
        *[("Shift+Enter", *at) for at in ((1, 500), (10, 9500))],
    ):
        page.press("#search", key)
        assert page.inner_text("#matches") == f"{count} of 10 matches"
        assert view_us(page) == [start - 2, start + 3]
    page.fill("#search", "")
    assert len(cells(page, "Kernels", 11)) == 3


def test_pointing_at_a_lit_mark_gives_the_match_and_not_its_neighbour(open_page):
    page = open_page(report_of(CROWDED))
    page.fill("#search", RSQRT)
    x, y = point(page, "stream 7", 4500)
    page.mouse.move(x + 1, y)
    assert page.inner_text("#tooltip").startswith(RSQRT)
    page.mouse.dblclick(x + 1, y)
    assert view_us(page) == [4499.75, 4501.25]


def test_a_pixel_is_shaded_by_how_full_it_is(open_page):
    rows = (f"k,{10 * n},{2 + 4 * stream},{stream}\n" for n in range(5000) for stream in (0, 1))
    page = open_page(report_of("name,start_us,dur_us,stream\n" + "".join(rows)))
    assert [page.evaluate(INK, f"stream {n}") for n in (0, 1)] == pytest.approx([0.2, 0.6], abs=0.02)


def test_a_job_of_128_ranks_opens_on_a_table_that_compares_them(open_page):
    job = Job(128)
    job.compute([100 + rank % 7 + 60 * (rank == 77) for rank in range(128)])
    for group in (*(range(n, n + 8) for n in range(0, 128, 8)), *(range(n, 128, 8) for n in range(8))):
        job.collective(tuple(group), 20)
    page = open_page(report_of(*job.traces()))
    rows = page.locator("#ranks tbody tr")
    assert rows.count() == 128
    chosen, table = page.locator("#ranks .chosen"), page.locator("#ranks").bounding_box()
    assert chosen.inner_text().startswith("rank 77, device 0 slowest")
    assert table["y"] < chosen.bounding_box()["y"] < table["y"] + table["height"] < 400

    page.click("#ranks th:text-is('compute')")
    assert [rows.nth(n).inner_text().split(",")[0] for n in (0, 1)] == ["rank 77", "rank 6"]
    page.click("#ranks td:text-is('rank 100, device 0')")
    assert page.inner_text("#figures h2").startswith("rank 100,")
    assert page.locator("#figures h2").bounding_box()["y"] < 800
    box = page.locator("#timeline").bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 35)
    page.wait_for_timeout(50)  # the scroll that the click began hides a tooltip
    page.mouse.move(box["x"] + 21, box["y"] + 35)
    assert page.inner_text("#tooltip").startswith("rank 100,")
    assert cells(page, "Largest stretches of exposed", 4)[0].endswith(
        "rank 77, device 0, which had held up rank 76, device 0"
    )


def test_nothing_is_cut_off_at_800_pixels(open_page):
    job = Job(2)
    job.compute((100_000, 900_000))
    job.collective((0, 1), 20)
    job.events[0] += [kernel(REDUCE * 2, 5, 700_000, stream=9), kernel("x" * 200, 950_000, 5)]
    page = open_page(report_of(*job.traces(), baseline=io.BytesIO(KINETO.encode())))
    page.set_viewport_size({"width": 800, "height": 800})
    page.click("#ranks td:text-is('rank 0, device 0')")
    assert cells(page, "Largest stretches of exposed", 4)[0].endswith("for a slower rank: rank 1, device 0")
    assert "relu" in cells(page, "Kernels that changed most", 6)
    page.wait_for_function("() => canvas.width < 800")
    assert page.evaluate(CUT_OFF) == []


def test_a_tooltip_shows_that_it_cuts_a_name_which_a_click_lets_one_copy(open_page):
    name = REDUCE * 9
    page = open_page(report_of(chrome(kernel(name, 0, 100))))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.mouse.click(*point(page, "stream 7", 50))
    assert page.inner_text("#tooltip").splitlines()[0].endswith("\N{HORIZONTAL ELLIPSIS}")
    page.keyboard.press("w")
    assert page.is_hidden("#tooltip")
    page.click("#copy")
    page.wait_for_selector("#copy:text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == name


def test_a_stretch_is_marked_with_its_cause_and_has_one_start_time(open_page):
    """The second file's first kernel is 30 us into the clock that the two share."""
    events = kernel("gemm", 500, 100.001), kernel(NCCL, 600.001, 50)
    traces = (chrome(*events, rank=n, baseTimeNanoseconds=10**18 + 30_000 * n) for n in (0, 1))
    page = open_page(report_of(*traces))
    page.click("#ranks td:has-text('rank 1')")
    assert cells(page, "Largest stretches of exposed", 2) == ["130.001 µs"]
    page.locator("#figures tr[tabindex]").first.click()
    facts = "exposed communication\n50 µs, from 130.001 µs\nCause: it shares stream 7 with compute"
    assert page.inner_text("#selected-facts") == facts
    marked = page.evaluate("timeline.draw() ?? canvas.toDataURL()")
    page.keyboard.press("Escape")
    assert page.is_hidden("#selection")
    assert page.evaluate("timeline.draw() ?? canvas.toDataURL()") != marked


def test_an_overlap_in_a_thread_log_names_its_threads(open_page):
    page = open_page(report_of(LOG))
    page.mouse.move(*point(page, "kernels overlap", 75))
    assert page.inner_text("#tooltip").splitlines()[2:] == [
        "thread 7, iteration 0: gemm",
        f"thread 8, iteration 0: {NCCL}",
    ]


def test_a_tile_trace_with_a_rank_that_only_waits(open_page):
    page = open_page(analyze(TILE_TRACE_V1))
    assert page.locator("#ranks tbody td:nth-child(6)").all_inner_texts() == [
        "12.000 us",
        "18.000 us",
        "30.000 us",
    ]
    page.click("#ranks td:has-text('rank 1')")
    page.locator("h3:has-text('idleness') + .box tr[tabindex]").first.click()
    assert "for a slower rank's signal" in page.inner_text("#selected-facts")
    page.click("#ranks td:has-text('rank 2')")
    assert page.inner_text("#figures h2").startswith("rank 2")


@pytest.mark.slow
def test_the_work_of_a_frame_follows_the_screen_and_not_the_kernels(open_page):
    rows = (f"k{n % 50},{10 * n},{4 + n % 9},{n % 2}\n" for n in range(100_000))
    page = open_page(report_of("name,start_us,dur_us,stream\n" + "".join(rows), comm="k1"))
    for _ in range(6):
        assert 10 < page.evaluate(COUNT_DRAWING) < 5 * 1200
        page.evaluate("timeline.zoom(0.2)")
