"""The page in headless Chromium, before real processes that are killed under it."""

import re
import signal
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, assert_accessible, button, finished, new_page, say
from support.clusters import CPU_ONLY
from support.servers import eventually, real_server, tiny_server
from support.workers import Worker

pytestmark = pytest.mark.slow
# Each look of the page at its nodes, so that a wrong state cannot slip between two of the test's.
RECORD_STATES = """() => {
    window.seen = [];
    const states = () => [...document.querySelectorAll(".node .state")].map(s => s.textContent);
    new MutationObserver(() => seen.push(states()))
        .observe(document.getElementById("cluster"), {subtree: true, characterData: true});
}"""


@pytest.fixture(scope="module")
def server():
    with real_server("--temperature", 0, "--max-seq-len", 128) as server:
        yield server


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#state")).to_have_text("Ready")


def add_to_next_request(page, **fields):
    def add(route):
        route.continue_(post_data=route.request.post_data_json | fields)

    page.route("**/chat/completions", add, times=1)


def test_a_real_model_answers_and_a_full_context_has_a_way_on(page, server):
    visit(page, server)
    expect(page.locator(".node")).to_contain_text([re.compile(r"Share100%Memory\d+ MiB of [1-9]")])
    reply = say(page, "word " * 200)
    expect(reply.locator(".advice")).to_contain_text(re.compile("message is too long.*holds 128"))
    expect(reply.locator(".advice button")).to_have_text(["Edit the message"])
    add_to_next_request(page, ignore_eos=True)
    reply = say(page, "word " * 80)
    expect(reply.locator(".advice")).to_contain_text("the context of 128 tokens is full")

    reply = say(page, "What is the capital of Japan?")
    expect(reply.locator(".advice")).to_contain_text("This chat no longer fits")
    button(reply, "Leave out older messages and retry").click()
    expect(reply.locator(".body")).to_have_text("The capital of Japan is Tokyo.")
    expect(reply.locator(".note")).to_contain_text("8 tokens")
    expect(page.locator(".turn")).to_have_count(3)
    expect(page.locator(".opens-context")).to_contain_text("Japan")

    button(say(page, "word " * 85), "Ask in a new chat").click()
    expect(page.locator(".turn")).to_have_count(1)
    expect(page.locator("#chat-list a")).to_have_count(2)
    expect(reply.locator(".body")).not_to_be_empty()


def test_stop_frees_the_server(page, server):
    visit(page, server)
    eventually(lambda: server.load() == (0, 0))
    add_to_next_request(page, ignore_eos=True, n=16)
    disconnects = server.metric("disconnects_total")
    reply = say(page, "Hello")
    expect(reply.locator(".body")).not_to_be_empty()
    button(page, "Stop").click()
    eventually(lambda: server.metric("disconnects_total") > disconnects)
    eventually(lambda: server.load() == (0, 0))


def test_the_picture_follows_workers_that_die_and_return_and_a_server_that_dies(browser, page):
    with ExitStack() as stack:
        first, second = (stack.enter_context(Worker(*CPU_ONLY)) for _ in range(2))
        flags = "--workers", first.address, second.address, "--shares", "0,1,1", "--timeout", 3
        small = "--max-memory", "1k", "--chat-template", "chatml", "--max-tokens", 20
        server = stack.enter_context(tiny_server(*flags, *small, "--ignore-eos"))
        visit(page, server)
        states, problem = page.locator(".node .state"), page.locator("#problem")
        expect(say(page, "Hi").locator(".advice")).to_contain_text("the server's --max-tokens")
        names = "|".join(["root", first.address, second.address, "the network"])
        expect(page.locator("#bottleneck")).to_have_text(re.compile(f"^({names})$"))
        figures = (
            r"Share[3-6]\d%Memory[\d.]+ .iB of [\d.]+ .iB.*\d+% / \d+%CPU.*layers.*MiB resident"
        )
        for worker in (first, second):
            expect(page.get_by_label(f"Node {worker.address}")).to_have_text(re.compile(figures))
        expect(page.locator("#links tbody tr")).to_have_text([re.compile(r"\d ms.*bit/s")] * 3)
        assert_accessible(page)

        page.evaluate(RECORD_STATES)
        second.process.kill()  # while idle
        expect(page.locator("#state")).to_have_text("1 missing")
        expect(states).to_have_text(["Serving", "Serving", "Missing"])
        expect(problem).to_contain_text(f"Running without worker {second.address}")
        expect(page.locator(".node").nth(1)).to_contain_text("Share100%")
        expect(page.locator("#events")).to_contain_text(f"Worker {second.address} was lost")
        seen = page.evaluate("seen")
        assert seen and not any("Missing" in each[:2] for each in seen)
        assert all(each[2] == "Missing" for each in seen if each[0] != "Serving")

        first.process.send_signal(signal.SIGSTOP)  # so that it dies with a reply under way
        reply = say(page, "Again")
        first.process.kill()
        expect(problem).to_contain_text(re.compile("does not fit.*root is .* short"))
        expect(page.locator("#state")).to_have_text("Repairing")
        expect(states).to_have_text(["Waiting", "Missing", "Missing"])
        expect(page.locator("#speed")).to_have_text("–")
        with new_page(browser, **PHONE) as phone:
            phone.goto(server.url)
            button(phone, "Details").click()
            expect(phone.locator(".node.missing").first).to_be_visible()
            assert_accessible(phone)

        stack.enter_context(Worker(*CPU_ONLY, port=second.port))
        expect(states).to_have_text(["Serving", "Missing", "Serving"])
        expect(finished(reply).locator(".note")).to_contain_text("20 tokens")

        server.process.kill()
        expect(page.locator("#state")).to_have_text("Offline")
        expect(states).to_have_text(["Unknown"] * 3)
        expect(page.locator("#speed, .figures dd")).to_have_text(["–"] * 5)
        expect(page.locator(".meter, .arc, .chart, #bottleneck")).to_have_count(0)
        expect(say(page, "Hello?").locator(".advice")).to_contain_text("cannot be reached")
