"""The report in real Chromium."""

import io
import math
import os
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import Page, sync_playwright

from basinscope.reporting.page import report
from tests.reporting.examples import bowl, hill

pytestmark = pytest.mark.slow

TAG = "<script>"
LINK = '<a href="#x">a</a>'
BREAKOUT = "</script><img src=x onerror='window.ran=1'>" + "long" * 40
FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-angle=swiftshader",  # WebGL without a GPU
    "--enable-unsafe-swiftshader",
]
CAMERA = "stage._fullLayout.scene._scene.getCamera().eye"


@dataclass
class Visit:
    page: Page
    errors: list
    requests: list


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    path = tmp_path_factory.mktemp("report") / "report.html"
    gaps = bowl(LINK).assign_attrs(title=BREAKOUT)
    gaps["loss"][0, :3] = [np.nan, np.inf, np.inf]
    report([hill([TAG, BREAKOUT]), bowl(TAG), gaps], path, title=BREAKOUT)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        seen = Visit(browser.new_page(viewport={"width": 900, "height": 700}), [], [])
        seen.page.set_default_timeout(180_000)  # software WebGL is slow on a busy machine
        seen.page.on("pageerror", lambda error: seen.errors.append(error))
        seen.page.on("console", lambda log: log.type == "error" and seen.errors.append(log.text))
        seen.page.on("request", lambda request: seen.requests.append(request.url))
        seen.page.goto(path.as_uri())
        seen.page.wait_for_selector("#stage .annotation-text")
        yield seen
        browser.close()


def pixels(element):
    return imread(io.BytesIO(element.screenshot()))[..., :3]


def coloured_share(element):
    return (np.ptp(pixels(element), axis=-1) > 0.2).mean()


def test_findings_come_first_and_everything_draws(visit):
    headings = visit.page.locator("h2").all_inner_texts()
    assert headings == ["Findings", "Figures", "Surface in 3-D", "Caveats", "Provenance"]
    assert visit.page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
    assert coloured_share(visit.page.locator("img").nth(1)) > 0.3
    assert coloured_share(visit.page.locator("#stage")) > 0.05


def turn_by_dragging(page, stage):
    """How far the camera moved."""
    before, box = page.evaluate(CAMERA), stage.bounding_box()
    x, y = box["x"] + box["width"] / 3, box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 100, y + 100, steps=3)
    page.mouse.up()
    page.mouse.move(0, 0)
    return math.dist(before.values(), page.evaluate(CAMERA).values())


def test_the_surface_turns_when_dragged(visit):
    stage = visit.page.locator("#stage")
    picture = pixels(stage)
    # On an overloaded machine, a drag is now and then lost.
    assert any(turn_by_dragging(visit.page, stage) > 0.3 for _ in range(3))
    assert (abs(pixels(stage) - picture).max(axis=-1) > 0.2).mean() > 0.03


def test_names_stay_text(visit):
    page = visit.page
    assert page.title() == page.locator("h1").inner_text() == BREAKOUT
    assert f"From {TAG} to" in page.locator("figcaption").first.inner_text()
    for index, name in [(1, LINK), (0, TAG)]:
        page.select_option("#scene", index=index)
        label = "name => stage.querySelector('.annotation-text')?.textContent === name"
        page.wait_for_function(label, arg=name)
        assert page.locator("main a, main script, img[src=x]").count() == 0
    assert page.evaluate("window.ran") is None


def test_figures_follow_the_dark_theme(visit):
    figure = visit.page.locator("img").first
    assert np.median(pixels(figure)) > 0.9
    visit.page.emulate_media(color_scheme="dark")
    assert np.median(pixels(figure)) < 0.2


def test_a_phone_does_not_scroll_sideways(visit):
    visit.page.set_viewport_size({"width": 360, "height": 700})
    visit.page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert visit.page.evaluate("document.documentElement.scrollWidth") <= 360
    assert visit.page.locator("img").first.bounding_box()["width"] > 300


def test_nothing_is_fetched_and_no_error_is_logged(visit):
    assert [url for url in visit.requests if not url.startswith("data:")] == [visit.page.url]
    assert visit.errors == []
