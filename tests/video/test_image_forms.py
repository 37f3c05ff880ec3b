"""What users hand to a call, a picture or a crop in place of a plain RGB array."""

import io

import pytest
from PIL import Image
from support.videos import SIDE, crossing_corners, crossing_frame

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


def test_an_open_file_is_not_taken_for_a_list_of_its_lines(predictor):
    file = io.BytesIO()
    Image.fromarray(crossing_frame(0)).save(file, "PNG")
    for images in file, [file]:
        with pytest.raises(TypeError, match=r"its bytes from read\(\)"):
            predictor(images)
