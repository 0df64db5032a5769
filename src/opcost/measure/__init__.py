"""Timing and comparing two versions of some code: whether one is faster, and whether they agree."""
