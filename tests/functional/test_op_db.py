import json
import subprocess
import sys
from pathlib import Path

import pytest

from opcost import functional

NOT_IN_TORCH = {"add_layer_norm", "add_rms_norm", "geglu", "quick_gelu", "swiglu", "swish"}


@pytest.mark.parametrize(
    "dtypes",
    ["float32", pytest.param("float64 float16 bfloat16 int64 bool complex64", marks=pytest.mark.sweep)],
)
def test_samples_and_error_cases(dtypes):
    command = [sys.executable, "-m", "tests.functional.op_db_samples", *dtypes.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert summary["failed"] == []
    assert set(summary["ran"]) == {"samples", "errors", *functional.__all__} - NOT_IN_TORCH
