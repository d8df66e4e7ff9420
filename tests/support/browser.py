"""Headless Chromium on the server's page, and what a user does there."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
LAN_NAME = "lan.test"  # loopback too, but the browser trusts it as little as a LAN address
_HOSTS = f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_PATIENCE_MS = 15_000
_PROBES = Path(__file__).with_name("page_probes.js")


@contextmanager
def chromium(*flags):
    """Playwright runs an event loop in this thread, so it must not outlast a module's tests."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[_HOSTS, *flags])


@contextmanager
def new_page(browser, **settings):
    """With storage of its own. An uncaught error or a blocked load fails the test."""
    context, errors = browser.new_context(reduced_motion="reduce", **settings), []
    context.set_default_timeout(_PATIENCE_MS)
    context.add_init_script(path=_PROBES)
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert not errors, errors


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def message_box(page):
    return page.get_by_label("Message", exact=True)


def say(page, text):
    """Returns the reply, which may not have begun."""
    message_box(page).fill(text)
    button(page, "Send").click()
    return page.locator(".assistant").last


def finished(reply):
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def assert_accessible(page):
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        faults, checked = page.evaluate("probes.audit()")
        assert not faults, (scheme, faults)
        assert checked["texts"] > 2 and checked["targets"] > 1
