"""The classification and box regression losses."""
