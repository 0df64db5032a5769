"""Marks for the tests that need more than the oldest versions that opcost allows."""

from importlib.metadata import version

import pytest
import torch


def needs_torch(least, reason):
    return pytest.mark.skipif(torch.__version__ < least, reason=f"needs torch {least}: {reason}")


def needs_transformers_5(reason):
    return pytest.mark.skipif(version("transformers") < "5", reason=f"needs transformers 5: {reason}")
