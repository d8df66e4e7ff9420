"""The page's chat in headless Chromium, before the real app and a model that follows a script."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support.browser import (
    LAN_NAME,
    PHONE,
    assert_accessible,
    button,
    finished,
    message_box,
    new_page,
    say,
)
from support.scripted_http import BREAKS, KEY, ScriptedHttp

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
DOCUMENT = """\
# Title

Some **bold**, *slanted* and `code`, with [a link](https://example.com/a).

1. one

2. two
   - inner
7. seven

| op | cost |
|---|--:|
| sum | `a|b` |

````text
```python
print(1)
```
````

```markdown
```sh
ls
```
```

> quoted
"""
LITERAL = [
    "print(2**3 + 4**2)",
    "a*b*c and (x+1)**2 + (y+1)**2",
    "__init__.py, snake_case_name, **/*.py and src/*/a/*/b",
    "COUNT(*), SUM(*), '*.py' or '*.js', f(*args, **kwargs)",
    r"\(x\), \\host\share and \.txt",
    "&amp; <b>not bold</b>",
    "def f():\n    return 1",
    "[1]: note",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/models)",
]


class TwoModels(ScriptedHttp):
    catalog = SimpleNamespace(
        on_demand=False,
        offers=[
            SimpleNamespace(name=name, summary=SimpleNamespace(kind="chat"))
            for name in ("qwen3", "qwen3-coder")
        ],
    )

    async def offers(self):
        return []


@pytest.fixture(scope="module")
def server():
    with TwoModels() as server:
        yield server


@contextmanager
def page_with_key(browser, **device):
    with new_page(browser, **device) as page:
        page.context.add_init_script(f"""
            if (location.search) {{
                localStorage.clear(), sessionStorage.clear(), history.replaceState(null, "", "/");
                sessionStorage["dllama-api-key"] = {KEY!r};
            }}""")
        yield page


def enter(page, url):
    page.goto(f"{url}/?as-a-new-user")
    expect(page.get_by_label("Model")).to_be_enabled()
    return page


@pytest.fixture(scope="module")
def window(browser):
    """Shared, since opening one takes longer than most tests."""
    with page_with_key(browser) as page:
        yield page


@pytest.fixture
def page(window, server):
    server.script = "Hello."
    return enter(window, server.url)


def converse(page, server, *pairs):
    for question, server.script in pairs:
        finished(say(page, question))


def test_markdown_is_formatted_and_no_character_of_code_is_lost(page, server):
    server.script = DOCUMENT + "\n" + "\n\n".join(LITERAL)
    body = finished(say(page, "Go")).locator(".body")
    for selector, texts in {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "a[href='https://example.com/a'][rel~=noreferrer]": ["a link"],
        "a": ["a link"],
        "li[value='7'], li li": ["inner", "seven"],
        "td": ["sum", "a|b"],
        "pre": ["```python\nprint(1)\n```", "```sh\nls\n```"],
        "blockquote": ["quoted"],
    }.items():
        assert body.locator(selector).all_text_contents() == texts, selector
    assert body.locator("> p").all_inner_texts()[1:] == LITERAL

    for text in (server.script, server.script.replace("\n", "\r\n")):
        for step in (1, 7):
            assert page.evaluate("a => probes.rendered(...a)", [text, step]) == body.inner_html()


def test_markup_stays_text_and_nothing_loads_from_elsewhere(window, server):
    requests = []
    window.on("request", lambda request: requests.append(request.url))
    page = enter(window, server.url)
    image = f"http://{LAN_NAME}:{server.url.rpartition(':')[2]}/cat.png"
    server.script = (
        f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}\n\n![cat]({image})\n```\n{MARKUP}\n```"
    )
    reply = finished(say(page, MARKUP))
    for part in (".thought", ".body > p >> nth=0", "pre", ".bubble", "#chat-list a"):
        expect(page.locator(part)).to_have_text(MARKUP)
    expect(reply.get_by_role("link", name="Image: cat")).to_have_attribute("href", image)
    expect(page.locator(":is(#turns, #chats) :is(img, script)")).to_have_count(0)
    assert page.title() == f"{MARKUP} – dllama"
    assert any("markdown-it" in url for url in requests)
    assert all(url.startswith(f"{server.url}/") for url in requests)


def test_code_and_replies_are_copied_with_and_without_a_secure_context(page, server):
    server.script = "Run **this**:\n```\nx = 2**3\n```"
    for is_secure in (True, False):
        if not is_secure:
            enter(page, server.url.replace("127.0.0.1", LAN_NAME))
        assert page.evaluate("Boolean(navigator.clipboard || crypto.randomUUID)") == is_secure
        reply = finished(say(page, "Go"))
        for name, text in (("Copy the code", "x = 2**3"), ("Copy the reply", server.script)):
            button(reply, name).click()
            expect(button(reply, name).locator("use")).to_have_attribute("href", "#icon-done")
            message_box(page).fill("")
            page.keyboard.press("ControlOrMeta+V")
            expect(message_box(page)).to_have_value(text)


def test_reasoning_is_open_while_it_lasts_and_is_not_sent_back(page, server):
    server.script = "<think>\nSecret steps.\n</think>\n\nFour."
    reply = finished(say(page, "Two and two?"))
    expect(reply.locator(".body")).to_have_text("Four.")
    expect(reply.get_by_text("Secret steps.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Secret steps.")).to_be_visible()
    with page.expect_request("**/chat/completions") as sent:
        finished(say(page, "Sure?"))
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Four."}

    page.evaluate("probes.holdStreams()")
    reply = say(page, "Really?")
    page.evaluate("probes.feed(['Let ', 'me see.'], 'reasoning_content')")
    expect(reply.locator("summary")).to_have_text("Thinking…")
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    page.evaluate("probes.feed(['Yes.'])")
    expect(reply.locator(".body")).to_have_text("Yes.")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()


def test_5000_fast_tokens_are_rendered_in_batches_and_not_parsed_over_and_over(page):
    words = re.findall(r"\s*\S+", DOCUMENT + "\nThe end of a part.\n\n" * 3)
    tokens = ["\n\n" * (i % len(words) == 0) + words[i % len(words)] for i in range(5000)]
    batches, text = [tokens[i : i + 125] for i in range(0, 5000, 125)], "".join(tokens)
    page.evaluate("probes.holdStreams()")
    reply = say(page, "Go")
    work = page.evaluate("batches => probes.feedAndCount(batches)", batches)
    assert len(batches) <= work["parses"] <= 2 * len(batches)
    assert len(text) <= work["characters"] < 1.5 * len(text)  # the whole each time would be 20
    assert work["removedNodes"] < 3 * len(batches)
    expect(reply.locator(".body > *").last).to_be_in_viewport()

    page.locator("#transcript").evaluate("transcript => { transcript.scrollTop = 0 }")
    expect(button(page, "Go to the end")).to_be_visible()
    page.evaluate("probes.feed(['\\n\\nThe last words.']), probes.finish(5001)")
    expect(reply.locator(".note")).to_contain_text("5,001 tokens")
    expect(page.locator(".bubble")).to_be_in_viewport()  # the reader was left in peace
    button(page, "Go to the end").click()
    expect(reply.get_by_text("The last words.")).to_be_in_viewport()
    whole = page.evaluate("text => probes.rendered(text, Infinity)", f"{text}\n\nThe last words.")
    assert reply.locator(".body").inner_html() == whole


def test_chats_settings_the_model_and_a_draft_outlast_a_reload(page, server):
    page.get_by_label("Model").select_option("qwen3-coder")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.keyboard.press("Enter")
    page.keyboard.type("Be kind.")
    page.get_by_label("Temperature").fill("0,5")
    button(page, "Save").click()
    converse(page, server, ("First", "One."))
    button(page, "New chat").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_label("Model").select_option("qwen3")
    converse(page, server, ("Second", "Two."))
    message_box(page).fill("Half a thought")

    page.reload()
    expect(page.locator(".body")).to_have_text(["Two."])
    expect(message_box(page)).to_have_value("Half a thought")
    expect(page.locator("#chat-list a")).to_have_text(["Second", "First"])
    page.get_by_role("link", name="First").click()
    expect(page.get_by_label("Model")).to_have_value("qwen3-coder")
    with page.expect_request("**/chat/completions") as sent:
        finished(say(page, "More"))
    body = sent.value.post_data_json
    assert [m["content"] for m in body["messages"]] == [
        "Be brief.\nBe kind.",
        "First",
        "One.",
        "More",
    ]
    assert (body["model"], server.sampling.temperature) == ("qwen3-coder", 0.5)


def test_version_1_is_read_and_broken_or_newer_entries_are_left_alone(page):
    turn = {"question": "Why?", "model": "qwen3", "reasoning": "", "answer": "So."}
    chat = {
        "title": "Old",
        "updated": 0,
        "first": 0,
        "turns": [turn | {"ending": {"kind": "done"}}],
    }
    entries = {
        "dllama-settings": json.dumps({"version": 1, "value": {"system": "Be old."}}),
        "dllama-chat-a": json.dumps({"version": 1, "value": chat | {"id": "a"}}),
        "dllama-chat-b": json.dumps({"version": 2, "value": chat | {"id": "b"}}),
        "dllama-chat-c": json.dumps({"version": 1, "value": chat | {"id": "c", "turns": [7]}}),
        "dllama-chat-d": "{",
    }
    page.evaluate("entries => { Object.assign(localStorage, entries) }", entries)
    page.reload()
    expect(page.locator("#chat-list")).to_contain_text("saved by a newer dllama")
    page.get_by_role("link", name="Old").click()
    expect(page.locator(".bubble, .body")).to_have_text(["Why?", "So."])
    button(page, "Settings").click()
    expect(page.get_by_label("System prompt")).to_have_value("Be old.")
    assert page.evaluate("({ ...localStorage })") == entries


def test_a_reply_goes_on_behind_another_chat_and_a_reload_keeps_what_came(page):
    page.evaluate("probes.holdStreams()")
    say(page, "Long")
    button(page, "New chat").click()
    page.evaluate("probes.feed(['So far'])")
    expect(button(page, "Stop")).to_be_hidden()
    page.go_back()
    expect(page.locator(".body")).to_have_text("So far")
    expect(button(page, "Stop")).to_be_visible()
    page.reload()
    expect(page.locator(".body")).to_have_text("So far")
    expect(page.locator(".advice")).to_contain_text("unfinished")


def test_editing_retrying_and_deleting_can_be_undone(page, server):
    converse(page, server, ("A", "One."), ("B", "Two."))
    server.script = "Other."
    button(page, "Retry").last.click()
    expect(page.locator(".body")).to_have_text(["One.", "Other."])
    button(page, "Edit the message").first.click()
    page.get_by_label("Edited message").fill("Changed")
    page.keyboard.press("Enter")
    expect(page.locator(".bubble, .body")).to_have_text(["Changed", "Other."])
    assert "Changed" in server.prompt and "One." not in server.prompt

    button(page, "Rename, export or delete “Changed”").click()
    button(page, "Delete").click()
    expect(page.locator(".turn, #chat-list a")).to_have_count(0)
    assert not page.evaluate("Object.keys(localStorage).filter(key => key.includes('chat-'))")
    for bodies in (["Other."], ["One.", "Other."], ["One.", "Two."]):
        button(page, "Undo").click()
        expect(page.locator(".body")).to_have_text(bodies)
    expect(button(page, "Undo")).to_be_hidden()
    page.reload()
    expect(page.locator(".bubble, .body")).to_have_text(["A", "One.", "B", "Two."])


def test_a_chat_is_renamed_exported_and_seen_by_another_tab(page, server):
    other = enter(page.context.new_page(), server.url)
    converse(page, server, ("Why?", "<think>\nHm.\n</think>\n\n**So.**"))
    page.get_by_role("button", name="Rename, export").click()
    page.get_by_label("Title").fill("My notes")
    page.keyboard.press("Enter")
    expect(other.locator("#chat-list a")).to_have_text(["My notes"])
    other.close()
    files = {}
    for kind in ("Markdown", "JSON"):
        page.get_by_role("button", name="Rename, export").click()
        with page.expect_download() as download:
            button(page, f"Export {kind}").click()
        files[download.value.suggested_filename] = download.value.path().read_text()
    assert files["My-notes.md"] == "# My notes\n\n## You\n\nWhy?\n\n## qwen3\n\n> Hm.\n\n**So.**\n"
    messages = json.loads(files["My-notes.json"])["messages"]
    assert [message["content"] for message in messages] == ["Why?", "**So.**"]


def test_a_full_storage_is_named_and_the_chat_goes_on(page, server):
    page.evaluate("""() => {
        for (let size = 1 << 23; size >= 1; size /= 2) {
            try { localStorage[size] = "x".repeat(size) } catch {}
        }
    }""")
    converse(page, server, ("A", "One."), ("B", "Two."))
    expect(page.get_by_role("alert")).to_contain_text("not saved")
    assert "One." in server.prompt


def test_a_wrong_key_is_named(browser, server):
    with new_page(browser, **PHONE) as page:
        page.goto(server.url)
        for key, fault in (("wrong", "refused this key"), ("clé", "only ASCII")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(fault)
        assert_accessible(page)
        page.keyboard.press("Escape")
        expect(page.locator("#state")).to_have_text("Key needed")
        button(page, "Enter the key").click()
        page.get_by_label("API key").fill(KEY)
        button(page, "Connect").click()
        expect(page.locator("#state")).to_have_text("Not loaded")
        page.reload()
        expect(page.locator("#state")).to_have_text("Not loaded")


def test_bad_settings_are_named_and_block_nothing(page, server):
    button(page, "Settings").click()
    for label, text in (("Temperature", "9"), ("Temperature", "warm"), ("Longest reply", "1,000")):
        page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_label(label)).to_have_accessible_description(re.compile("Enter a"))
    page.keyboard.press("Escape")
    expect(say(page, "Hi").locator(".body")).to_have_text("Hello.")

    button(page, "Settings").click()
    page.get_by_label("Longest reply").fill("2")
    button(page, "Save").click()
    expect(say(page, "Hi").locator(".advice")).to_contain_text("that your settings allow")


def test_a_double_click_on_send_cancels_nothing_and_stop_keeps_what_came(page):
    page.evaluate("probes.holdStreams()")
    message_box(page).fill("Go")
    button(page, "Send").dblclick()
    page.evaluate("probes.feed(['Begun'])")
    expect(page.locator("[aria-busy=true] .body")).to_have_text(["Begun"])
    message_box(page).fill("Next")
    page.keyboard.press("Enter")
    button(page, "Stop").click()
    expect(page.locator(".body, .note")).to_have_text(["Begun", "Stopped"])
    expect(message_box(page)).to_have_value("Next")


def test_a_failure_is_shown_and_can_be_tried_again(page, server):
    server.script = BREAKS
    expect(say(page, "Go").get_by_role("alert")).to_contain_text("the engine broke")
    server.script = "Mended."
    button(page, "Try again").click()
    expect(page.locator(".bubble, .body")).to_have_text(["Go", "Mended."])


def test_the_keyboard_comes_to_the_message_first(page):
    expect(message_box(page)).to_be_focused()
    page.keyboard.press("Tab")
    expect(button(page, "Send")).to_be_focused()
    page.evaluate("document.body.tabIndex = -1, document.body.focus()")
    page.keyboard.press("Tab")
    expect(button(page, "Skip to the message box")).to_be_focused()
    page.keyboard.press("Enter")
    expect(message_box(page)).to_be_focused()


def audit_each_view(page, server, is_phone):
    wide = f"{'x' * 200}\n```\n{'y' * 200}\n```\n" + "| column " * 20 + "\n" + "|-" * 20
    assert_accessible(page)
    thought = "<think>\nHm.\n</think>\n\n"
    converse(page, server, ("z" * 200, f"{thought}{DOCUMENT}\n{wide}"), ("B", BREAKS))
    page.get_by_text("Reasoning").first.click()
    button(page, "Edit the message").last.click()
    assert_accessible(page)
    button(page, "Settings").click()
    page.get_by_label("Temperature").fill("9")
    button(page, "Save").click()
    assert_accessible(page)
    page.keyboard.press("Escape")
    if is_phone:
        button(page, "Chats").click()
        expect(message_box(page)).to_be_hidden()
        assert_accessible(page)
    page.get_by_role("button", name="Rename, export").click()
    assert_accessible(page)
    button(page, "Delete").click()
    assert_accessible(page)

    # The audit does find faults.
    button(page, "Undo").evaluate("b => b.style = 'color: #bbb; min-height: 29px'")
    assert len(page.evaluate("probes.audit()")[0]) == 2


def test_contrast_targets_and_width_on_a_desktop(page, server):
    audit_each_view(page, server, is_phone=False)


def test_contrast_targets_and_width_on_a_phone(browser, server):
    with page_with_key(browser, **PHONE) as page:
        audit_each_view(enter(page, server.url), server, is_phone=True)
