"""An address's password and tokens reach its server, and nothing else."""

import base64
import contextlib
import logging
import random
import traceback
from pathlib import Path

import av
import pytest
from support.commands import run
from support.output_files import files_in
from support.videos import serve, start_response, write_crossing

from roihead import cli
from roihead._addresses import hide_secrets, parse_source

SECRET = "hunter2"


@pytest.fixture
def host():
    """A server that has a video for the right password and token."""
    data = Path(write_crossing("served.mp4", 3)).read_bytes()
    authorization = "Basic " + base64.b64encode(f"me:{SECRET}@".encode()).decode()

    def respond(handler):
        if handler.headers["Authorization"] != authorization:
            handler.send_response(401)
            handler.send_header("WWW-Authenticate", 'Basic realm="camera"')
            handler.end_headers()
        elif handler.path != f"/clip.mp4?token={SECRET}":
            handler.send_error(404)
        else:
            start_response(handler, "video/mp4", len(data))
            handler.wfile.write(data)

    with serve(respond) as host:
        yield host


def test_detect_writes_and_prints_no_secret(host, finder):
    good = f"http://me:{SECRET}%40@{host}/clip.mp4?token={SECRET}"
    status, output, errors = run("detect", finder, good, f"http://me:{SECRET}@{host}/other.mp4?token={SECRET}")
    assert (status, "3 frames" in output) == (1, True)
    assert f"cannot open http://{host}/other.mp4: Server returned 401" in errors
    files = files_in(Path("detections"), hidden=True)
    assert "videos/clip.jsonl" in files
    assert SECRET not in output + errors + repr(files)


@pytest.mark.parametrize(
    "words", ["ADDRESS MODEL", "MODEL a.mp4 --no-pictures ADDRESS", "MODEL --save csv ADDRESS", "MODEL --tile ADDRESS"]
)
def test_an_address_in_the_wrong_place_is_not_repeated(words, finder, capsys):
    meanings = {"ADDRESS": f"rtsp://me:{SECRET}@127.0.0.1/a?token={SECRET}", "MODEL": str(finder)}
    with contextlib.suppress(SystemExit):
        cli.main(["detect", *(meanings.get(word, word) for word in words.split())])
    output, errors = capsys.readouterr()
    assert "rtsp://127.0.0.1/a" in errors
    assert SECRET not in output + errors


@pytest.mark.parametrize(
    "form", ["http://me:{0}@{1}/a?token={0}", "rtsp://me:{0}@{1}/a", "http://me:{0}/{0}@{1}", "ftp://me:{0}@{1}/a"]
)
def test_no_traceback_or_log_has_a_secret(form, host, predictor, caplog, capfd):
    address = form.format(SECRET, host)
    caplog.set_level(logging.DEBUG)
    av.logging.set_level(av.logging.DEBUG)
    try:
        with pytest.raises((ConnectionError, ValueError)) as streamed:
            next(predictor.stream(address))
    finally:
        av.logging.set_level(None)
    with pytest.raises(ValueError, match="is an address") as called:
        predictor(address)
    texts = [caplog.text, *capfd.readouterr()]
    for error in (streamed.value, called.value):
        while error:  # error trackers also follow a context that a traceback leaves out
            texts += traceback.format_exception(error)
            error = error.__context__
    assert SECRET not in "".join(texts)


def test_no_part_of_any_password_is_shown():
    generator = random.Random(0)
    for _ in range(2000):
        password = "".join(generator.choices(["Z", "7", "Z7", *"@/?#:%&= .'"], k=generator.randint(1, 6)))
        for text in (
            f"rtsp://me:{password}@camera:554/main",
            f"https://camera/a.mp4?token={password}",
            f"rtsp://camera/user=me&password={password}",
        ):
            address = parse_source(text)
            shown = f"{address} {address!r} {address.stem} {parse_source(Path(text))}"
            if " " not in password:
                shown += hide_secrets(f"there is no file {Path(text)}")
            assert not {"Z", "7"} & set(shown), text


def test_a_password_that_could_be_taken_for_the_host_is_refused(finder):
    status, _, errors = run("detect", finder, f"rtsp://127.0.0.1:{SECRET}/x@127.0.0.1/a")
    assert status == 1
    assert errors.endswith("rtsp://... has no clear host. Write a password's / ? # and @ as %2F %3F %23 and %40\n")


def test_the_rest_of_a_message_stays():
    message = "cannot open http://camera:80: me@work has http://camera/a.mp4, and rtsp://camera:554/b is a@2x.png."
    assert hide_secrets(message) == message
    assert hide_secrets("no file 'rtsp:/me:two words@camera/a?b=c'.") == "no file 'rtsp://camera/a'."


def test_space_around_an_address_does_not_make_it_a_file_whose_name_is_shown():
    for text in " rtsp://user:secret@camera/main", "rtsp://user:secret@camera/main\r\n":
        address = parse_source(text)
        assert (str(address), address.location) == ("rtsp://camera/main", "rtsp://user:secret@camera/main")


def test_digits_are_a_camera_unless_a_file_has_that_name():
    assert str(parse_source("0")) == str(parse_source("/dev/video0")) == "/dev/video0"
    assert parse_source("0").stem == "video0"
    Path("0").mkdir()
    assert parse_source("0") == Path("0")
    assert str(parse_source(0)) == "/dev/video0"
