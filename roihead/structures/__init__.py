"""The types that the other folders exchange. No torch."""

from .detections import Detections
from .kinds import KINDS, Kind

__all__ = ["KINDS", "Detections", "Kind"]
