"""Image URLs and limits. Every fetch goes to a loopback server that the test starts."""

import asyncio
import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from deployments.config import Config
from deployments.transport.failures import QueueFull
from deployments.transport.generation import InFlightGeneration
from harness.models.vision import as_file, chat, image_part, noise
from postprocess.messages import TextParams
from preprocess.errors import RequestError
from preprocess.job import Job
from preprocess.pictures import Picture
from tests.deployments.loops import in_event_loop
from tests.imaging import load, loader_of, prepare

PHOTO = noise(60, 40)
FILE = as_file(PHOTO)
ALLOWED = {"allowed_media_domains": ["127.0.0.1"]}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/slow":
            self.server.over.wait()
            return
        elsewhere = f"http://localhost:{self.server.server_port}/secret"
        places = {"/moved": "photo", "/away": elsewhere, "/loop": "/loop", "/disk": "file:///x"}
        bodies = {"/photo": FILE, "/big": bytes(10**6), "/page": b"<html>"}
        self.send_response(302 if self.path in places else 200 if self.path in bodies else 404)
        self.send_header("Location", places.get(self.path, ""))
        self.end_headers()
        self.wfile.write(bodies.get(self.path, b""))


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.over = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture(scope="module")
def model(tiny_vision_models):
    return tiny_vision_models("llava").name


def after_a_good_one(source):
    return [{"role": "user", "content": [image_part(PHOTO), image_part(source)]}]


def refusal(model, messages, **settings):
    with pytest.raises(RequestError) as raised:
        prepare(model, messages, **settings)
    assert raised.value.param == "messages"
    return raised.value.status, str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:{port}/photo",
        "http://127.0.0.1:{port}/moved",
        "DATA:;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        "data:image/jpeg;charset=utf-8;base64," + base64.encodebytes(FILE).decode(),
    ],
    ids=["fetched", "redirected", "url-safe and unpadded", "wrapped and mislabelled"],
)
def test_urls_give_the_same_pixels(model, site, url):
    prompt, _ = prepare(model, after_a_good_one(url.format(port=site.server_port)), **ALLOWED)
    assert prompt.images[0].hashes == prompt.images[1].hashes


@pytest.mark.parametrize(
    ("url", "status", "why"),
    [
        ("http://localhost:{port}/secret", 422, "is at 'localhost', which allowed_media_domains"),
        ("http://127.0.0.1@localhost:{port}/secret", 422, "is at 'localhost'"),
        ("http://127.0.0.1:{port}/away", 422, "is redirected to 'localhost'"),
        ("http://127.0.0.1:{port}/disk", 422, "needs a data:, http: or https: URL"),
        ("http://127.0.0.1:{port}/loop", 422, "is redirected more than 5 times"),
        ("http://127.0.0.1:{port}/gone", 422, "could not be fetched: status 404"),
        ("http://127.0.0.1:{port}/slow", 422, "did not arrive in 2 s"),
        ("http://127.0.0.1:{port}/big", 422, "takes the downloads over the limit of 99999 bytes"),
        ("https://127.0.0.1:{port}/photo", 422, "could not be fetched"),
        ("http://127.0.0.1:{port}/page", 400, "is not a PNG"),
        ("http://[", 422, "has a URL that is not valid"),
        (f"file://{__file__}", 422, "needs a data:"),
        ("data:image/png;base64,A", 400, "is not valid base64"),
        ("data:image/png;base64," + base64.b64encode(FILE[:500]).decode(), 400, "is broken"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_image_is_named_with_the_reason(model, site, url, status, why):
    limits = ALLOWED | {"media_fetch_timeout_s": 2, "max_body_bytes": 99999}
    answer = refusal(model, after_a_good_one(url.format(port=site.server_port)), **limits)
    assert answer[0] == status
    assert f"image 2 {why}" in answer[1]
    assert "/secret" not in site.asked


def test_no_host_is_allowed_by_default(model, site):
    url = f"http://127.0.0.1:{site.server_port}/secret"
    assert refusal(model, after_a_good_one(url))[0] == 422
    assert "/secret" not in site.asked


@pytest.mark.parametrize(
    ("turn", "settings", "why"),
    [
        ([PHOTO] * 3, {"max_images": 2}, "over the limit of 2"),
        ([PHOTO], {"max_image_pixels": 2399}, "image 1 is 60x40, which is over the limit of 2399"),
        ([PHOTO] * 3, {"max_request_pixels": 7000}, "image 3 takes the request over the limit"),
        ([Image.new("1", (1, 300_000))], {}, "image 1 is 1x300000, which is too thin"),
        ([PHOTO] * 24, {}, "maximum context length is 1536 tokens"),
        ([PHOTO] * 2, {"max_pixel_bytes_in_flight": 6000}, "over the limit of 6000 bytes"),
        (["<image>", PHOTO], {}, "may not contain <image>"),
        (["<ima", "ge>", PHOTO], {}, "may not contain <image>"),
    ],
)
def test_limits_refuse_before_any_decoding(model, turn, settings, why, monkeypatch):
    monkeypatch.setattr(Picture, "decode", pytest.fail)
    status, message = refusal(model, chat(turn), **settings)
    assert status == 400
    assert why in message


def test_a_marker_without_images_stays_text(model):
    assert prepare(model, chat(["What does <image> mean?"]))[0].images == ()


def test_prompts_with_other_images_are_routed_as_other_prompts(model):
    prompts = [prepare(model, chat([image]))[0] for image in (PHOTO, PHOTO, noise(60, 40, seed=1))]
    assert len({prompt.token_ids.tobytes() for prompt in prompts}) == 1
    jobs = (Job(prompts=[prompt], n=1, text=TextParams()) for prompt in prompts)
    needs = (InFlightGeneration("", job, 0, None).needs(4, None) for job in jobs)
    assert len({one.prefix_hashes[-1] for one in needs}) == 2


@in_event_loop
async def test_pixels_in_flight_are_bounded_and_decoding_leaves_the_loop_free(model, monkeypatch):
    config = Config(model=model, max_pixel_bytes_in_flight=5000)
    loader, entered, release = loader_of(config), threading.Event(), threading.Event()
    monkeypatch.setattr("ray.put", lambda _: (entered.set(), release.wait(20)))

    first = asyncio.create_task(load(loader, config, chat([PHOTO])))
    assert await asyncio.to_thread(entered.wait, 20)
    with pytest.raises(QueueFull):
        await load(loader, config, chat([PHOTO]))
    first.cancel()
    release.set()
    await asyncio.wait([first])
    await load(loader, config, chat([PHOTO]))
    assert loader.bytes_in_flight == 0
