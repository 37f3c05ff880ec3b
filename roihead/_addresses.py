"""Tells cameras and network addresses from files, and keeps an address's secrets out of messages and names."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

SCHEMES = ("rtsp", "rtsps", "http", "https")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# A user, a colon that no port follows, and everything up to the last @, since a password may hold spaces.
_USER_AND_PASSWORD = r"[^\s/:]+:(?!\d*(?:/|:?\s)).*@"
# Path() turns the two slashes after a scheme into one.
_ADDRESS_IN_TEXT = re.compile(rf"\b(rtsps?|rtmps?|https?|ftp):/+((?:{_USER_AND_PASSWORD})?\S*)", re.IGNORECASE)
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d*)?", re.IGNORECASE)
_PLAIN_PATH = re.compile(r"[\w./~%+-]*")
_CAMERA_DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
_MAX_STEM_LENGTH = 100


@dataclass(frozen=True, repr=False)
class Address:
    """A camera's device, or a URL. Its str and repr hold no user, password or query.

    Attributes:
        scheme: one of `SCHEMES`, or "camera".
        location: what FFmpeg opens. It must reach no message or file.
    """

    scheme: str
    location: str

    def __repr__(self) -> str:
        return hide_secrets(self.location) if self.scheme == "camera" else f"{self.scheme}://{self._public_part()}"

    def _public_part(self) -> str:
        return _public_part(self.location.partition("://")[2])

    @property
    def stem(self) -> str:
        """The name of its result files: a served file's own, or else one made of the host and the path."""
        if self.scheme == "camera":
            name = PurePosixPath(self.location).name
        else:
            name = self._public_part()
            path = PurePosixPath(name.partition("/")[2])
            if path.suffix:
                name = path.stem
        return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:_MAX_STEM_LENGTH] or "stream"


def parse_source(source: str | os.PathLike[str] | int) -> Path | Address:
    """Returns the file, the camera or the URL that a user names. Digits are a camera, unless a file has that name."""
    if isinstance(source, int):
        return Address("camera", f"/dev/video{source}")
    text = os.fspath(source)
    url = text.strip()  # a line of a file, or a pasted address, often has space around it
    if match := _SCHEME.match(url):
        scheme = match[1].lower()
        return Address(scheme, f"{scheme}://{url[match.end() :]}")
    if text.isascii() and text.isdigit() and not os.path.lexists(text):
        return parse_source(int(text))
    if _CAMERA_DEVICE.fullmatch(text):
        return Address("camera", text)
    if _ADDRESS_IN_TEXT.match(text) and not os.path.lexists(text):  # an address that has been through Path()
        return parse_source(text.replace(":/", "://", 1))
    return Path(text)


def check_address(address: Address) -> None:
    """Raises for an address that is not of a video, or in which a part of the password could be taken for the host."""
    if address.scheme == "camera":
        return
    if address.scheme not in SCHEMES:
        raise ValueError(f"{address} is not an RTSP or HTTP address. Give a file by its path")
    authority, rest = _split_authority(address.location.partition("://")[2])
    has_host = _HOST.fullmatch(authority.rpartition("@")[2])
    if not has_host or ("@" in authority and "@" in rest):
        raise ValueError(f"{address} has no clear host. Write a password's / ? # and @ as %2F %3F %23 and %40")


def hide_secrets(text: str) -> str:
    """Returns a message without the user, the password and the query of any address in it."""

    def hide(match: re.Match[str]) -> str:
        rest = match[2].rstrip(".,:;'\")")  # the message's own punctuation
        public = _public_part(rest)
        return match[0] if rest in (public, "") else f"{match[1]}://{public}{match[2][len(rest) :]}"

    return _ADDRESS_IN_TEXT.sub(hide, text)


def _split_authority(text: str) -> tuple[str, str]:
    """Splits what follows the scheme into the user, password, host and port, and the rest."""
    authority = re.split("[/?#]", text, maxsplit=1)[0]
    return authority, text[len(authority) :]


def _public_part(text: str) -> str:
    """Returns the host, the port and the path from what follows the scheme."""
    authority, rest = _split_authority(text)
    host = authority.rpartition("@")[2]
    if "@" in rest or not _HOST.fullmatch(host):  # there is no telling where a password ends
        return "..."
    path = re.split("[?#]", rest, maxsplit=1)[0]
    # Some cameras take the password in the path, as in /user=admin&password=secret.
    return host + path if _PLAIN_PATH.fullmatch(path) else host
