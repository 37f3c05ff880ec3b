"""The types that the other folders exchange. No torch."""

from .kinds import KINDS, Kind

__all__ = ["KINDS", "Kind"]
