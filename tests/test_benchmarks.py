"""The benchmarks' logic, on small sizes. Times are not judged here."""

import pytest
import torch
from support import rehearsal

from benchmarks import __main__ as command
from benchmarks.workloads import Setup


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_every_workload_agrees_with_its_peer_and_gets_a_row(as_on_a_gpu, tmp_path):
    setup = Setup(torch.device("cpu"), size=(128, 192), channels=8, boxes=60, gpu=as_on_a_gpu)
    with rehearsal.torch_cuda():
        command.run(setup, list(command.GROUPS), 1, tmp_path / "table.md")
    rows = [line.split(" | ") for line in (tmp_path / "table.md").read_text().splitlines()[4:]]
    assert {"| pool, NCHW", "| detect"} <= {row[0] for row in rows}
    assert any("CUDA graph" in row[0] for row in rows) == as_on_a_gpu
    assert all(float(row[1]) > 0 and float(row[3]) > 0 for row in rows)
