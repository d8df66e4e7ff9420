"""Makes docs/page.png: a real model on a root and two local workers, in Chromium.

PYTHONPATH=tests python tools/page_screenshot.py
"""

from pathlib import Path

from playwright.sync_api import Page, expect

from support.browser import chromium
from support.servers import real_server
from support.workers import running_workers

PICTURE = Path(__file__).resolve().parents[1] / "docs/page.png"
QUESTIONS = [
    "What is the capital of Japan?",
    "Name three planets.",
    "Write a Python function that tests whether a number is prime.",
]


def hold_chats(page: Page) -> None:
    for question in QUESTIONS:
        page.get_by_role("button", name="New chat", exact=True).click()
        page.get_by_label("Message", exact=True).fill(question)
        page.keyboard.press("Enter")
        expect(page.locator(".note")).to_contain_text("token")
    page.mouse.move(0, 0)


def main() -> None:
    with running_workers(2, "--accelerator", 0, "--max-memory", "2G") as workers:
        cluster = "--workers", *(worker.address for worker in workers), "--shares", "2,1,1"
        flags = "--max-seq-len", 4096, "--max-memory", "4G", "--temperature", 0
        with real_server(*cluster, *flags) as server, chromium("--disable-lcd-text") as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 960})
            page.goto(server.url)
            expect(page.locator("#state")).to_have_text("Ready")
            hold_chats(page)
            expect(page.locator("#bottleneck")).to_be_visible()
            page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
