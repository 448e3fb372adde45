"""The HTML page, driven in headless Chromium."""

import shutil

import pytest

from tests.timeline.samples import KINETO, NCCL, chrome, kernel, report_of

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
COUNT_DRAWING = """() => {
  let calls = 0;
  timeline.context.fillRect = timeline.context.fillText = () => calls++;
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


def test_names_stay_text(open_page):
    name = "</script><!--<script><img src=x onerror=console.error(1)>$data\u2028&amp;"
    header = {"deviceProperties": [{"id": 0, "name": name}]}
    page = open_page(report_of(chrome(kernel(name, 0, 9), kernel("k", 0, 1, cat=name), **header)))
    page.mouse.move(*page.evaluate(PROBE, ["stream 7", 4])["at"])
    page.wait_for_selector("td")
    for selector in ("#tooltip", "summary", "td[title*=onerror]"):
        assert name in page.text_content(selector)
    assert page.locator("img").count() == 0


def test_the_work_of_a_frame_follows_the_screen_and_not_the_kernels(open_page):
    rows = (f"k{n % 50},{10 * n},{4 + n % 9},{n % 2}\n" for n in range(100_000))
    page = open_page(report_of("name,start_us,dur_us,stream\n" + "".join(rows), comm="k1"))
    for _ in range(6):
        assert 10 < page.evaluate(COUNT_DRAWING) < 5 * 1200
        page.evaluate("timeline.zoom(0.2)")
