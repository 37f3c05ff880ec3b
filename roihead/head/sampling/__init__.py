"""Matches boxes to objects, and draws the ones to train on."""
