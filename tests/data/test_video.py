"""Videos in HDR, with repeated frames, and with pixels that are not square."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from roihead.data.video import Video, write_video

PQ, HLG, BT2020 = 16, 18, 9  # H.273's codes
COLOURS = np.array([(120, 120, 120), (190, 140, 110), (60, 130, 70), (70, 110, 180)])
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])


def hdr_signal(colours, transfer):
    """Encodes sRGB colours by BT.2100, with white at 203 cd/m²."""
    light = 203 * ((colours / 255 + 0.055) / 1.055) ** 2.4 @ BT709_TO_BT2020.T
    if transfer == PQ:
        power = (light / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = light / 1000 * (light / 1000 @ BT2020_LUMA)[:, None] ** (-0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


# FFmpeg takes 3 s for each video's table of colours.
@pytest.mark.parametrize("transfer", [HLG, pytest.param(PQ, marks=pytest.mark.full_size)])
def test_hdr_gets_the_colours_of_sdr(transfer, tmp_path):
    signal = hdr_signal(COLOURS, transfer)
    luma = signal @ BT2020_LUMA
    planes = [64 + 876 * luma, 512 + 896 * (signal[:, 2] - luma) / 1.8814, 512 + 896 * (signal[:, 0] - luma) / 1.4746]
    frame = av.VideoFrame(64, 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.zeros((16, plane.line_size // 2), "<u2")
        rows[:, :64] = np.rint(values).repeat(16)
        plane.update(rows)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 5, width=64, height=16, pix_fmt="yuv444p10le")
        stream.color_trc, stream.color_primaries, stream.colorspace = transfer, BT2020, BT2020
        container.mux(stream.encode(frame) + stream.encode())
    [frame] = Video(tmp_path / "a.mkv")
    np.testing.assert_allclose(frame.image.read()[8, 8::16], COLOURS, atol=10)


def test_an_empty_packet_repeats_the_frame(tmp_path):
    with av.open(tmp_path / "a.nut", "w") as container:
        stream = container.add_stream("ffv1", 5, width=16, height=16, pix_fmt="bgr0")
        for index, grey in enumerate([50, None, None, 200, None]):
            if grey is None:
                packet = av.Packet(b"")
                packet.stream = stream
            else:
                [packet] = stream.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), grey, np.uint8), "rgb24"))
            packet.time_base = Fraction(1, 5)
            packet.pts = packet.dts = index
            container.mux(packet)
    video = Video(tmp_path / "a.nut")
    frames = [(round(frame.time, 3), frame.image.read()[0, 0, 0]) for frame in video]
    assert frames == [(0, 50), (0.2, 50), (0.4, 50), (0.6, 200), (0.8, 200)]
    assert video.damage is None


@pytest.mark.parametrize(("rotation", "expected"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_a_written_video_keeps_the_shape_of_the_pixels(rotation, expected, tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 5, width=32, height=16)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(rotation)
        container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", (32, 16)))) + stream.encode())
    video = Video(tmp_path / "a.mp4")
    [frame] = video
    with write_video(tmp_path / "b.mp4", video.rate, pixel_aspect=video.pixel_aspect) as writer:
        writer.add(frame.time, Image.fromarray(frame.image.read()))
    with av.open(tmp_path / "b.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == expected
