"""What users hand to a call, a picture or a crop in place of a plain RGB array."""

import io

import numpy as np
import pytest
from PIL import Image
from support.commands import run
from support.videos import SIDE, crossing_corners, crossing_frame, write_crossing

from roihead.export import Predictor

TRUE_BOXES = [[x, y, x + SIDE, y + SIDE] for x, y in crossing_corners(0)]  # red, green and blue


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "RGBX", "P", "PA", "CMYK", "YCbCr", "HSV"])
def test_a_pil_image_in_any_mode_gives_the_boxes_of_its_colours(mode, predictor):
    image = Image.fromarray(crossing_frame(0)).convert(mode)
    assert predictor(image).boxes.tolist() == TRUE_BOXES
    assert [detections.boxes.tolist() for detections in predictor([image, image])] == [TRUE_BOXES] * 2


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGBA"])
@pytest.mark.parametrize("tile", [0, 96])
def test_a_pil_image_gives_what_its_file_gives(mode, tile, finder):
    predictor = Predictor(finder, provider="cpu", threads=1, tile=tile)
    image = Image.fromarray(crossing_frame(0)).convert(mode)
    image.save("image.png")
    assert predictor(image).to_dicts() == predictor("image.png").to_dicts() != []


def test_alpha_stays_a_band_that_can_be_chosen(finder):
    red, green, blue = Image.fromarray(crossing_frame(0)).split()
    image = Image.merge("RGBA", [blue, green, blue, red])
    assert Predictor(finder, provider="cpu", threads=1, bands=[4, 2, 3])(image).boxes.tolist() == TRUE_BOXES


@pytest.mark.parametrize("tile", [0, 160])
def test_bgr_is_for_arrays_and_not_for_pil_images(tile, finder):
    predictor = Predictor(finder, provider="cpu", threads=1, bgr=True, tile=tile)
    pixels = crossing_frame(0)
    for detections in predictor([Image.fromarray(pixels), pixels[:, :, ::-1]]):
        np.testing.assert_allclose(detections.boxes, TRUE_BOXES, atol=2)


def test_a_frame_is_drawn_and_cropped_as_its_pixels_are(predictor):
    [(frame, detections)] = predictor.stream(write_crossing("clip.mp4", 1), with_frames=True)
    assert detections.plot(frame) == detections.plot(frame.pixels)
    np.testing.assert_array_equal(detections.crops(frame), detections.crops(frame.pixels))


def test_a_video_or_an_address_in_place_of_an_image_leads_to_stream(predictor):
    detections = predictor(crossing_frame(0))
    for use in predictor, detections.plot, detections.crops:
        with pytest.raises(ValueError, match=r"predictor\.stream\('clip\.mp4'\)"):
            use("clip.mp4")
        with pytest.raises(ValueError, match="is an address") as raised:
            use("http://user:secret@127.0.0.1:1/a.jpg")
        assert "secret" not in str(raised.value)


def test_an_address_in_quotes_is_skipped_without_its_password(finder):
    status, _, errors = run("detect", finder, '"rtsp://user:secret@camera/main"')
    assert status == 1
    assert "skipped" in errors
    assert "secret" not in errors


def test_an_open_file_is_not_taken_for_a_list_of_its_lines(predictor):
    file = io.BytesIO()
    Image.fromarray(crossing_frame(0)).save(file, "PNG")
    for images in file, [file]:
        with pytest.raises(TypeError, match=r"its bytes from read\(\)"):
            predictor(images)


def test_an_address_given_as_the_model_is_named_without_its_password():
    with pytest.raises(FileNotFoundError, match=r"^there is no file rtsp://127\.0\.0\.1:1/live$"):
        Predictor("rtsp://user:secret@127.0.0.1:1/live")
