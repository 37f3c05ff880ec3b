"""Checks and names the videos and addresses of a job before the work."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from .._addresses import Address, check_address
from ..data.range_check import MAX_SURVEYED_IMAGES, RangeCheck
from ..data.video import Video, VideoSource, import_av
from ..data.video_streams import LiveVideo, open_address
from ..structures.metadata import Metadata
from .input_checks import check_image_size
from .tracking import import_trackers

_SURVEY_STEP = 5  # frames, so that the survey of a video's range sees its first few seconds


def check_video(path: str, metadata: Metadata, is_range_given: bool) -> None:
    """Raises before the work if a video's frames are too large for the model, or do not fit its range."""
    try:
        video = Video(Path(path), metadata.pixel_format)
    except (OSError, ValueError, ModuleNotFoundError):  # these are reported when its turn comes
        return
    check_image_size(metadata, video.stored_size, path)
    if _is_range_in_doubt(video, metadata) and not is_range_given:
        frames = itertools.islice(video, 0, _SURVEY_STEP * MAX_SURVEYED_IMAGES, _SURVEY_STEP)
        RangeCheck(metadata).survey((path, frame.image) for frame in frames)


def check_stream(video: VideoSource, address: Address, metadata: Metadata, is_range_given: bool) -> None:
    """Does what `check_video` does for an address, whose frames cannot be surveyed beforehand."""
    check_image_size(metadata, video.stored_size, str(address))
    if _is_range_in_doubt(video, metadata) and not is_range_given:
        raise ValueError(
            f"{address} has values of {video.bits} bits. Give those of black and white, with --range or value_range="
        )


def _is_range_in_doubt(video: VideoSource, metadata: Metadata) -> bool:
    """A video of 9 to 15 bits states its white, which counts unless the model has a range of its own."""
    return video.bits >= 16 or (video.bits > 8 and metadata.value_range is not None)


def check_tracking(has_videos: bool) -> None:
    """Raises if `--track` has nothing to track, or lacks its library."""
    if not has_videos:
        raise ValueError("--track needs a video, a camera or an address. Leave it out for images")
    import_trackers()


def name_addresses(addresses: Sequence[Address], taken: Sequence[str]) -> dict[Address, str]:
    """Returns a stem that is not `taken` for each address's files, in the order to run them: a live source is last."""
    addresses = list(dict.fromkeys(addresses))
    for address in addresses:
        check_address(address)
        import_av()
    if len(addresses) > 1:
        live = [address for address in addresses if _is_live(address)]
        if len(live) > 1:
            raise ValueError(
                f"{live[0]} is live and never ends, so {live[1]} would never run. Run each by itself, with its own -o"
            )
        addresses.sort(key=lambda address: address in live)

    used = {stem.casefold() for stem in taken}
    stems = {}
    for address in addresses:
        candidates = itertools.chain([address.stem], (f"{address.stem}-{number}" for number in itertools.count(2)))
        stems[address] = next(stem for stem in candidates if stem.casefold() not in used)
        used.add(stems[address].casefold())
    return stems


def _is_live(address: Address) -> bool:
    try:
        video = open_address(address, None, lambda message: None)
    except ConnectionError:  # this is reported when its turn comes
        return False
    with contextlib.closing(video):
        return isinstance(video, LiveVideo)
