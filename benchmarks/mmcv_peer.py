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
    """A call of `mmcv.ops.NAME`, or of that function here. Only the results cross the pipe while it is timed."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([str(PYTHON), "-I", __file__, name, str(torch.get_num_threads())], **pipes) as peer:
        assert peer.stdin is not None

        def call() -> list[torch.Tensor]:
            assert peer.stdin is not None
            assert peer.stdout is not None
            peer.stdin.write(b".")
            peer.stdin.flush()
            return [torch.frombuffer(data, dtype=dtype).view(shape) for data, dtype, shape in pickle.load(peer.stdout)]

        pickle.dump([x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments], peer.stdin)
        yield call


def rotated_pyramid(maps: list[torch.Tensor], rois: list[torch.Tensor], scales: list[float]) -> list[torch.Tensor]:
    from mmcv.ops import roi_align_rotated

    return [
        torch.cat(
            [
                roi_align_rotated(*level[:2], 7, level[2], 2, True, True)[:, 0]
                for level in zip(maps, rois, scales, strict=True)
            ]
        )
    ]


def _serve(name: str, threads: str) -> None:
    from mmcv import ops

    torch.set_num_threads(int(threads))
    arguments = pickle.load(sys.stdin.buffer)
    while sys.stdin.buffer.read(1):
        results = (globals().get(name) or getattr(ops, name))(*arguments)
        pickle.dump([(bytearray(x.numpy().tobytes()), x.dtype, x.shape) for x in results], sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
