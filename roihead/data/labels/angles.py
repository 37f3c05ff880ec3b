"""Converts the angles of label files to degrees, and notices when they seem to be in the other unit."""

import math

ANGLE_UNITS = ("degrees", "radians")
_FULL_TURN = math.tau + 0.005  # in radians, with room for a number that was rounded up


class Angles:
    """Sees every angle of a data set, since no single angle tells its unit.

    Args:
        unit: one of `ANGLE_UNITS`, as `--angles` gives it, or None for the unit that each format defines.
    """

    def __init__(self, unit: str | None = None) -> None:
        if unit not in (None, *ANGLE_UNITS):
            raise ValueError(f"--angles must be degrees or radians, and not {unit!r}")
        self.unit = unit
        self._largest: dict[str, tuple[float, str]] = {}  # the largest angle and its file, by the format's unit

    def to_degrees(self, angle: float, path: str, format_unit: str = "degrees") -> float:
        """Returns an angle of the file at `path` in degrees, in the direction that it has."""
        if not math.isfinite(angle):
            raise ValueError(f"its angle is {angle}")
        if abs(angle) > self._largest.get(format_unit, (0, ""))[0]:
            self._largest[format_unit] = abs(angle), path
        return math.degrees(angle) if (self.unit or format_unit) == "radians" else angle

    def check(self) -> None:
        """Raises if no unit was given, and the angles seen so far look like the unit that their format does not use."""
        if self.unit:
            return
        for format_unit, (angle, path) in self._largest.items():
            if format_unit == "degrees" and angle <= _FULL_TURN:
                cause = "the angles should be degrees, but all lie within ±2π, as radians do"
            elif format_unit == "radians" and angle > _FULL_TURN:
                cause = "the angles should be radians, but some lie past ±2π, as degrees do"
            else:
                continue
            raise ValueError(f"{cause}. The largest is {angle:g}, in {path}. Give --angles degrees|radians")
