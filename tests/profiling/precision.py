"""Changing torch's float32 precision settings, which monkeypatch can't put back."""

from contextlib import contextmanager


@contextmanager
def precision(library, value):
    before, library.fp32_precision = library.fp32_precision, value
    try:
        yield
    finally:
        library.fp32_precision = before
