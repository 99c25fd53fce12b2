"""The page and the notebook displays, in a real browser."""

import os
import shutil

import pytest

from nemo_sft import check_dataset, inspect_row
from nemo_sft.samples import CHAT
from tests.audit.rows import HOSTILE, MESSY, chat

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# The least contrast between any text and the nearest background behind it.
LEAST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll(".nemo-sft :not(style)")]
    .filter(node => [...node.childNodes].some(child => child.nodeType === 3 && child.data.trim()));
  return Math.min(...texts.map(node => {
    const ratio = light(getComputedStyle(node).color) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        yield page


def test_the_page(run, write, tmp_path, page):
    source = write([chat("<i>", f"{HOSTILE} 渡轮🚢"), *MESSY, {HOSTILE: "\ud800"}], "<img src=x>.jsonl")
    result = run("check", source, CHAT, "--seq-length", 128, "--html", "out/report.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "out/report.html").as_uri())

    assert (result.exit_code, requests) == (1, [page.url])
    assert page.title() == "Not fit to train: <img src=x>.jsonl"
    assert page.locator("script, img, link").count() == 0
    assert page.locator("h2").all_inner_texts() == ["Problems", "Sources", "Lengths", "Packing", "Samples"]
    assert page.get_by_label("Sources").locator("tbody th").all_inner_texts() == [source, str(CHAT)]
    spelled = HOSTILE.replace("\x1b", "\\x1b").replace("\x9b", "\\x9b").replace("\u202e", "\\u202e")
    assert page.locator(".ns-sample mark").first.text_content() == f"{spelled} 渡轮🚢<|im_end|>"

    duplicate = page.get_by_text("same as <img src=x>.jsonl, row 1, line 2")
    assert not duplicate.is_visible()
    page.get_by_text("Exact duplicate").click()
    assert duplicate.is_visible()

    titles = page.locator(".ns-histogram").first.locator("[title]").evaluate_all("bars => bars.map(bar => bar.title)")
    assert sum(int(title.split()[-2]) for title in titles) == 36
    shares = page.locator(".ns-pack").evaluate_all(
        "packs => packs.map(p => [p.querySelector('i:last-child'), p].map(e => e.getBoundingClientRect()))"
        ".map(([last, all]) => (last.right - all.left) / all.width)"
    )
    assert len(shares) > 10
    assert all(0.2 < share < 1.001 for share in shares)
    assert "share_prefixes=True would" in page.locator(".ns-tree figcaption").inner_text()
    starts = page.locator(".ns-branch s").evaluate_all("all => all.map(each => each.getBoundingClientRect().width)")
    assert starts[0] == 0 < min(starts[1:])

    backgrounds = set()
    for scheme, width in (("light", 1200), ("dark", 320)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        backgrounds.add(page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))
    assert len(backgrounds) == 2


def test_notebook_displays_leave_their_host_alone(page, smol):
    row = inspect_row([chat("<b>Hi</b>", "Hello.", "More " * 30, "No.")], smol, 48, fast=False)
    report = check_dataset(CHAT, smol, fast=False)
    host = "<h1 id='host'>Notebook</h1>"
    look = "host => getComputedStyle(host).font + getComputedStyle(host).color"
    page.set_content(host)
    before = page.locator("#host").evaluate(look)
    page.set_content(f"{host}<div id='row'>{row._repr_html_()}</div>{report._repr_html_()}")
    assert page.locator("#host").evaluate(look) == before
    assert page.locator("#row mark").all_text_contents() == ["Hello.<|im_end|>", "No.<|im_end|>"]
    assert "<b>Hi</b>" in page.locator("#row .ns-ignored").first.text_content()
    assert "More More" in page.locator("#row del").text_content()
    assert page.locator(".nemo-sft h1").inner_text() == "Fit to train"
    assert "TRAINED ┃ Hello.⟦<|im_end|>⟧" in repr(row)
    assert repr(report).endswith("Fit to train: no problems found.")
