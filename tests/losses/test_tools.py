"""Tests of `benchmarks.gpu_kernels` and `benchmarks.gpu_check`, which run without a GPU here."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu_check


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_without_spills(capability):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.gpu_kernels", "--small", "--second-order"]
    output = subprocess.check_output(
        [*command, "--capability", capability],
        cwd=gpu_check.ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    rows = [line.strip("| ").split(" | ") for line in output.strip().splitlines()[2:]]
    assert len(rows) == 3
    assert [row[-2] for row in rows] == ["none"] * 3
    assert rows[-1][-1] == (
        "accumulate_weight_grad, compute_hidden_grad, project_and_gather, project_and_scatter"
    )


def test_check_script_writes_its_results(tmp_path):
    assert gpu_check.main(["--small", "--output", str(tmp_path)]) == 0
    (path,) = tmp_path.iterdir()
    results = json.loads(path.read_text())
    assert results["tests_passed"]
    assert {row["Loss"].split(",")[0] for row in results["baselines"]} == {"ctc", "rnnt", "joint"}
    assert all(row["ms"] > 0 for row in results["published"])
