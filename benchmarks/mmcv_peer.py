"""Runs mmcv's ops in the Python that MMCV_PYTHON names, since mmcv needs a torch of its own."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

PYTHON = os.environ.get("MMCV_PYTHON")


@contextmanager
def in_mmcv(name: str, *arguments: Any) -> Iterator[Callable[[], list[torch.Tensor]]]:
    """Yields a call of `mmcv.ops.NAME` or of `rotated_pyramid`. Only the results cross the pipe while it is timed."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([str(PYTHON), "-I", __file__, name, str(torch.get_num_threads())], **pipes) as peer:
        assert peer.stdin is not None

        def call() -> list[torch.Tensor]:
            assert peer.stdin is not None
            assert peer.stdout is not None
            peer.stdin.write(b".")
            peer.stdin.flush()
            return [torch.frombuffer(data, dtype=dtype).view(shape) for data, dtype, shape in pickle.load(peer.stdout)]

        pickle.dump([item.cpu() if isinstance(item, torch.Tensor) else item for item in arguments], peer.stdin)
        yield call


def rotated_pyramid(maps: list[torch.Tensor], rois: list[torch.Tensor], scales: list[float]) -> list[torch.Tensor]:
    from mmcv.ops import roi_align_rotated

    pooled = [
        roi_align_rotated(level, level_rois, 7, scale, 2, True, True)[:, 0]
        for level, level_rois, scale in zip(maps, rois, scales, strict=True)
    ]
    return [torch.cat(pooled)]


def _serve(name: str, threads: str) -> None:
    from mmcv import ops

    torch.set_num_threads(int(threads))
    arguments = pickle.load(sys.stdin.buffer)
    function = rotated_pyramid if name == "rotated_pyramid" else getattr(ops, name)
    while sys.stdin.buffer.read(1):
        results = function(*arguments)
        packed = [(bytearray(item.numpy().tobytes()), item.dtype, item.shape) for item in results]
        pickle.dump(packed, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
