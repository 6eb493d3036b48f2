"""The report in Chromium, on a desk and on a phone."""

import shutil

import numpy as np
import pytest

QUESTIONS = [
    "Which should I use, and how good is it?",
    "What does it cost?",
    "Where does it fail?",
    "Is my data sound?",
    "Would more labels help?",
]
MARKUP = "<img src=x onerror=alert(1)>&amp;" + "W" * 60
# Whatever sticks out of the window, unless a box around it scrolls or clips.
OVERFLOWING = """[...document.body.querySelectorAll('*')].filter(element => {
    for (let box = element.parentElement; box; box = box.parentElement)
        if (getComputedStyle(box).overflowX != 'visible') return false;
    const {left, right} = element.getBoundingClientRect();
    return left < 0 || right > innerWidth;
}).map(element => element.outerHTML.slice(0, 200))"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def views(browser, tmp_path):
    """Yield the page at each width, and then check what must hold of every report."""

    def view(result):
        (file := tmp_path / "report.html").write_text(result.report, "utf-8")
        for width in 1280, 360:
            page, events = browser.new_page(viewport={"width": width, "height": 800}), []
            for kind in "request", "console", "dialog":
                page.on(kind, lambda event, events=events: events.append(event))
            page.goto(file.as_uri())
            assert page.locator("h2").all_inner_texts() == QUESTIONS
            assert page.evaluate("document.body.scrollHeight") < (6000 if width > 1000 else 9000)
            yield page
            page.evaluate("document.querySelectorAll('details').forEach(own => own.open = true)")
            assert page.evaluate(OVERFLOWING) == []
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            assert [getattr(event, "url", event) for event in events] == [file.as_uri()]
            page.close()

    return view


def test_pictures_show_and_names_stay_text(views, evaluate, hard_task, tiny_backbone):
    for split in "train", "test":
        (hard_task / split / "red").rename(hard_task / split / MARKUP)
    task = hard_task.rename(hard_task.with_name(MARKUP))
    for page in views(evaluate(task, {MARKUP: tiny_backbone}, ["avg", "fused"])):
        assert MARKUP in page.locator("h1").inner_text()
        assert MARKUP in page.locator(".classes").inner_text()
        assert page.locator(".experts").is_visible()
        page.locator("nav").get_by_text(QUESTIONS[2]).click()
        assert abs(page.locator("#failures").bounding_box()["y"]) < 1
        assert page.locator("#failures .gallery img").first.bounding_box()["width"] > 90


def test_fifty_candidates_fold(views, evaluate, ready_task):
    generator, labels = np.random.default_rng(0), np.arange(60) % 3
    marks = {f"model_{n}": np.eye(3, 3 + 5 * n)[labels] * (1 + n / 20) for n in range(50)}
    tasks = [
        ready_task(name, labels=labels, **{k: generator.normal(own) for k, own in marks.items()})
        for name in ("first", "second")
    ]
    for page in views(evaluate(tasks, probe="knn")):
        assert page.locator(".ranking tbody tr:visible").count() == 10
        page.get_by_text("All 50 candidates").first.click()
        assert page.locator(".ranking tbody tr:visible").count() == 50
        assert page.locator("#cost .plot .dot").count() == 50


def test_a_thousand_classes_fold(views, evaluate, ready_task):
    generator, labels = np.random.default_rng(0), np.arange(3000) % 1000
    rows = generator.normal(generator.normal(size=(1000, 16))[labels], 0.6)
    for page in views(evaluate(ready_task(labels=labels, x=rows), probe="ridge")):
        assert "top 5" in page.locator("#failures").inner_text()
        assert page.locator(".classes tbody tr:visible").count() == 12
        page.get_by_text("All 1,000 classes").click()
        assert page.locator(".classes tbody tr:visible").count() == 1000
        assert page.locator("#failures").bounding_box()["height"] < 3000
