"""The pages in Chromium, on a server of two versions of a tiny model, for an admin and a team."""

import hashlib
import json
import re
from contextlib import closing

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from harness.serving import paced
from harness.serving.browser import chromium
from harness.serving.server import Server

ADMIN, TEAM = "the-admins-secret", "the-teams-secret"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def server(small_model):
    with Server(api_key=ADMIN) as server:
        keys = [
            {"name": name, "sha256": hashlib.sha256(secret.encode()).hexdigest(), "admin": admin}
            for name, secret, admin in (("ops", ADMIN, True), ("search", TEAM, False))
        ]
        (keys_file := server.home / "keys.yaml").write_text(yaml.safe_dump(keys))
        server.run_in_every_process(paced)
        server.serve_run(
            model=None,
            models=[
                {"model": small_model.name, "model_version": "old"},
                # It sleeps until a request pins it.
                {"model": small_model.name, "model_version": "new", "engine_replicas": 0},
            ],
            engine_max_replicas=1,
            engine_cpus=0.25,
            served_model_name=MARKUP,
            keys_file=str(keys_file),
            dtype="float32",
            engine_threads=1,
        )
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(server, browser):
    """Opens a page in a new tab. None may fail, break its policy or call another origin."""
    urls, errors = [], []

    def visit(path, key=None):
        page = context.new_page()
        page.goto(server.url + path)
        if key:
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(key + "\n")
        return page

    with browser.new_context() as context:
        context.set_default_timeout(90_000)
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
        yield visit
        assert errors == []
        assert all(url.startswith(server.url + "/") and "secret" not in url for url in urls)
        assert context.storage_state() == {"cookies": [], "origins": []}


def say(page, message):
    page.get_by_label("Message").fill(message)
    page.keyboard.press("Enter")
    return page.locator("#transcript > *").last


def long_request(server, key, client_id):
    body = {"prompt": "a private prompt", "max_tokens": 16000, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {key}", "x-request-id": client_id}
    return closing(server.begin(body, headers))


def test_it_shows_nothing_without_a_key(server, visit):
    page = visit("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("This server needs a key")
    page.keyboard.type("wröng ключ\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("That key was refused")
    assert "bold" not in page.content()
    assert server.send("/status", None, {"Authorization": ""})[0] == 401

    page.keyboard.type(ADMIN + "\n")
    expect(page.locator("#models")).to_contain_text(MARKUP)
    page.reload()
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "bold" not in page.content()


def test_it_chats_as_the_openai_client_does(server, visit):
    page, messages = visit("/#playground", TEAM), []
    page.get_by_label("Most tokens").fill("12")
    page.get_by_label("Temperature").fill("0")
    for question in MARKUP, "And then?":
        turn = say(page, question)
        expect(turn).to_contain_text("finished by")
        messages.append({"role": "user", "content": question})
        [choice] = server.client.chat.completions.create(
            model="", messages=messages, max_tokens=12, temperature=0
        ).choices
        assert turn.locator(".answer").text_content() == choice.message.content
        messages.append({"role": "assistant", "content": choice.message.content})

    expect(say(page, "1" * 17000).locator(".problem")).to_contain_text("16384")


def test_an_answer_streams_stays_text_and_stops(server, visit):
    page = visit("/#playground", TEAM)

    def force_markup(route):
        grammar = {"regex": f"{MARKUP.replace('.', '[.]')}(ab){{4000}}"}
        body = route.request.post_data_json | {"structured_outputs": grammar, "max_tokens": 9000}
        route.continue_(post_data=json.dumps(body))

    page.route("**/v1/chat/completions", force_markup)
    turn = say(page, "Hello")
    expect(turn.locator(".answer")).to_contain_text(MARKUP + "ab")
    page.keyboard.press("Escape")
    expect(turn).to_contain_text("Stopped.")
    assert page.locator("main img, .answer *").count() == 0
    server.wait_until_idle()


def test_it_ranks_a_searchs_answers(server, visit):
    page = visit("/#playground", TEAM)
    page.get_by_role("combobox", name="Mode", exact=True).select_option("Beam search")
    page.get_by_label("Beams").fill("4")
    rows = say(page, "Hello").locator("tbody tr")
    expect(rows).to_have_count(4)
    reply = server.client.chat.completions.create(
        model="",
        messages=[{"role": "user", "content": "Hello"}],
        n=4,
        max_tokens=16,
        extra_body={"use_beam_search": True},
    )
    for row, choice in zip(rows.all(), reply.choices, strict=True):
        rank, score, text = row.locator("td").all_text_contents()
        assert (int(rank), text.removesuffix("…")) == (choice.index + 1, choice.message.content)
        assert float(score) == pytest.approx(choice.score, abs=0.001)


def test_a_team_sees_its_own_requests_and_an_admin_sees_all(server, visit):
    with long_request(server, ADMIN, "of-ops"), long_request(server, TEAM, MARKUP):
        admin = visit("/", ADMIN)
        expect(admin.locator("#requests tbody tr")).to_contain_text(["of-ops", MARKUP])
        expect(admin.locator("#requests tbody tr")).to_contain_text(["decoding"] * 2)
        expect(admin.locator("#usage tbody tr")).to_have_count(2)
        expect(admin.locator("#summary")).to_contain_text(re.compile(r"· [1-9]\S*\soutput"))
        team = visit("/", TEAM)
        expect(team.locator("#requests tbody tr")).to_contain_text([MARKUP])
        assert team.locator("#usage tbody b").all_text_contents() == ["search"]
        assert "of-ops" not in team.content()
        assert b"private" not in server.send("/status")[2]
        assert admin.locator("main img").count() == 0

        admin.set_viewport_size({"width": 320, "height": 640})
        assert admin.evaluate("document.documentElement.scrollWidth") == 320
    server.wait_until_idle()


def test_the_docs_list_every_route_and_try_one(server, visit):
    page, paths = visit("/docs"), json.loads(server.send("/openapi.json")[2])["paths"]
    expect(page.locator(".route .path")).to_have_text(list(paths))
    chat = page.locator(".route", has_text="/v1/chat/completions")
    chat.locator("summary").first.press("Enter")
    chat.get_by_text("ChatBody").click()
    expect(chat.locator("dt:has(:text-is('top_p')) + dd")).to_have_text(
        "number > 0 and ≤ 1 · default 1"
    )
    for key, status in ("", "401"), (TEAM, "200"):
        page.get_by_label("API key").fill(key)
        chat.get_by_role("button", name="Send").click()
        expect(chat.get_by_role("status")).to_contain_text(status)
    expect(chat.locator("pre")).to_contain_text('"object": "chat.completion"')
    # Every route, and every object that it names, can be drawn.
    for _ in range(3):
        page.evaluate("document.querySelectorAll('details').forEach((one) => (one.open = true))")
        expect(page.get_by_role("button", name="Send")).to_have_count(len(paths))


def test_it_reports_a_killed_engine_and_its_successor(server, visit):
    page = visit("/", ADMIN)
    replica = page.locator("#replicas tr", has_text=re.compile("^Engine.*-old"))
    pid = int(re.search(r"(\d+) on", replica.inner_text())[1])
    assert pid in server.each("pid")
    psutil.Process(pid).kill()
    expect(page.locator("#problems")).to_contain_text(re.compile("A replica of Engine.*-old died"))
    death = page.locator("#events tr", has_text="Died")
    expect(death).to_contain_text(re.compile(rf"Process {pid} on \S+ \w+"))
    expect(replica).to_have_text([re.compile(rf"-old (?!{pid} )\d+ on .*Ready")])
    expect(page.locator("#models tbody tr").first).to_contain_text("Serving")
    expect(page.get_by_role("heading", level=1)).to_have_text("Serving, but needs a look")


def test_it_shows_versions_and_pins_one_which_wakes(server, visit):
    status, playground = visit("/", ADMIN), visit("/#playground", TEAM)
    versions = status.locator("#models tbody tr")
    expect(versions).to_contain_text(["old100%Serving", "new0%Asleep"])
    playground.get_by_label("Version").select_option("new")
    playground.get_by_label("Most tokens").fill("1")
    expect(say(playground, "Hello")).to_contain_text("version new")
    expect(versions).to_contain_text(["old100%Serving", "new0%Serving"])
    expect(status.locator("#events tr", has_text="Scaled")).to_contain_text("The cause: wake.")


def test_it_says_when_the_server_is_gone(server, visit):
    page = visit("/", ADMIN)
    expect(page.locator("#models")).to_contain_text("Serving")
    server.kill()
    expect(page.get_by_role("heading", level=1)).to_have_text("The server is not answering")
    expect(page.locator("#summary")).to_contain_text("The figures below are from")
