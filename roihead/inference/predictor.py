"""Runs an exported detector on images."""

import ctypes
import dataclasses
import itertools
import logging
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import numpy as np

from .. import rotated
from .._files import PathLike
from ..data.pixels import as_image, read_pixels
from ..data.rasters import Raster, open_image
from ..structures.arrays import Array, gpu_of
from ..structures.limits import MAX_SIDE
from ..structures.mask_forms import FORMS, PASTED, finish_masks
from ..structures.metadata import Metadata, Size, is_engine
from .inputs import Batch, Windows, as_bytes, as_frame
from .on_gpu import OnGpu
from .on_host import OnHost
from .runners.engine import EngineRunner
from .runners.onnx import PROVIDERS, OnnxRunner
from .runners.protocol import GpuRunner, HostRunner, Runner
from .tiles import Found, Grid, detect_in_tiles, finished

_OF_THIS_PROCESS = ("_runner", "_steps", "_process", "_takes_frames", "metadata", "inputs", "outputs", "provider")
_RUNNERS: weakref.WeakSet[object] = weakref.WeakSet()
_FAR = 4  # an image that is shrunk this many times gets a warning
_TILES_ON_A_CPU = 4  # more at once only take more memory


class _Unless(str):
    """A default that tiles change."""


_FLOAT = _Unless("float")


def _keep_forever() -> None:
    """A forked child lacks its parent's threads, so closing a session would wait for them without end."""
    for runner in _RUNNERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner))


os.register_at_fork(after_in_child=_keep_forever)


class Predictor:
    """Runs an ONNX file in ONNX Runtime, or an engine in TensorRT. It needs no torch, and threads may share it.

    With torch it also runs an AOTInductor package.

    Args:
        masks: the form of a Mask R-CNN's masks. "float" is torchvision's, probabilities [N, 1, H, W]. "bool" is where
            those reach the file's threshold, mostly a half. "rle" is the same as a list of COCO's run-length dicts, and
            "polygons" as a list of COCO's lists of outlines. "labels" is one int32 [H, W] image that numbers the
            detections from 1, where the higher score wins. "unpasted" is the probabilities within each box,
            [N, 1, M, M].
        provider: "cuda" or "cpu". It is an error if that one does not start. By default CUDA where it is installed.
        score_thresh, nms_thresh: for a file that takes its thresholds as inputs. By default the model's own.
        device: the GPU, as 1 or "cuda:1", or "cpu". By default the thread's current GPU. That stays as it was.
        bgr: whether images have their channels in reverse, as OpenCV's do.
        on_device: on a GPU, leaves the results' arrays there, for `torch.from_dlpack` and its like.
        cuda_graphs: whether to replay a CUDA graph for a shape that recurs.
        batch_size: the most images of a call that run at once, which bounds its memory.
        threads: how many a call may use on the CPU. By default one for each core.
        tile: detects in square tiles of this side, in the image's pixels, and merges them. `masks` then default to
            "rle". By default the tile that the model was trained on, if any, and 0 for none.
        overlap: of the tiles, in pixels or, below 1, as a share of their side.
        bands: the image's bands that the model gets, from 1. By default the file's own.
        value_range: the values of black and of white, such as (0, 4095). By default the file's own.

    Attributes:
        class_names: by label, or None if the export was given none.
        metadata: the file's, with the keys of docs/export.md as attributes.
        inputs, outputs: the names of the file's tensors.
        provider: what it runs on: "cuda", "cpu" or "tensorrt". The logger `roihead` tells it too.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        masks: str = _FLOAT,
        provider: str | None = None,
        score_thresh: float | None = None,
        nms_thresh: float | None = None,
        device: int | str | None = None,
        bgr: bool = False,
        on_device: bool = False,
        cuda_graphs: bool = True,
        batch_size: int = 16,
        threads: int | None = None,
        tile: int | None = None,
        overlap: float = 0.2,
        bands: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self._options: dict[str, Any] = options | {"path": Path(path).absolute()}
        self._process = os.getpid()
        if min(batch_size, 1 if threads is None else threads) < 1:
            raise ValueError("batch_size and threads must be at least 1")
        if masks not in FORMS:
            raise ValueError(f"masks must be one of {', '.join(FORMS)}, not {masks!r}")
        if provider not in (None, *PROVIDERS):
            raise ValueError(f"provider must be one of {', '.join(PROVIDERS)}, not {provider!r}")
        provider, index = _place(provider, device)
        self._mask_form, self._bgr, self._on_device = masks, bgr, on_device
        path = Path(path)
        if is_engine(path) and provider == "cpu":
            raise ValueError(f"{path} is an engine, which runs only on a GPU. Use the ONNX file")
        self._runner: Runner
        if is_engine(path):
            self._runner = EngineRunner(path, index, cuda_graphs)
        elif path.suffix.lower() == ".pt2":
            from .runners.aoti import AotiRunner

            self._runner = AotiRunner(path, provider, index)
        else:
            self._runner = OnnxRunner(path, provider, index, cuda_graphs, threads)
        asked_for = {name: np.asarray(options[name]).tolist() for name in ("bands", "value_range")}
        given: dict[str, Any] = {
            name: value for name, value in (asked_for | {"tile": tile}).items() if value is not None
        }
        self.metadata: Metadata = dataclasses.replace(self._runner.metadata, **given)
        self._said: set[str] = set()
        if self.metadata.tile:
            if on_device or not 16 <= self.metadata.tile <= MAX_SIDE:
                raise ValueError(f"a tile needs a side of 16 to {MAX_SIDE:,}, and its results stay on the host")
            Grid((1, 1), self.metadata.tile, overlap)  # which checks the overlap
            self._mask_form = "rle" if isinstance(masks, _Unless) else masks
        if self.metadata.kind != "detector":
            raise ValueError(f"{path} holds a bare RoIHead, which takes features. Predictor needs a whole detector")
        self._takes_frames = "frames" in self._runner.inputs
        thresholds = {}
        for name, asked in (("score_threshold", score_thresh), ("iou_threshold", nms_thresh)):
            if asked is not None and name not in self._runner.inputs:
                raise ValueError(f"the thresholds of {path} are built in. Export it again with --threshold-inputs")
            if asked is not None and not 0 <= asked <= 1:
                raise ValueError(f"a threshold must be within 0..1, not {asked}")
            if name in self._runner.inputs:
                thresholds[name] = np.array([getattr(self.metadata, name) if asked is None else asked], "float32")
        self._steps: OnGpu | OnHost
        if self._runner.gpu:
            self._steps = OnGpu(cast(GpuRunner, self._runner), self._runner.gpu, thresholds)
        else:
            self._steps = OnHost(cast(HostRunner, self._runner), thresholds, threads)
        self.class_names = self.metadata.class_names
        self.inputs, self.outputs = list(self._runner.inputs), list(self._runner.outputs)
        self.provider = self._runner.provider
        _RUNNERS.add(self._steps)
        logging.getLogger("roihead").info("%s runs on the provider %s", path, self.provider)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no runtime. It has the path and the options, and opens the file again."""
        return {name: value for name, value in vars(self).items() if name not in _OF_THIS_PROCESS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Predictor.__init__(self, **state["_options"])
        vars(self).update(state)

    def __copy__(self) -> "Predictor":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _follow_fork(self) -> None:
        if self._process != os.getpid():
            if self.provider != "cpu":
                raise RuntimeError("CUDA does not work after a fork. Start the processes with the method 'spawn'")
            self.__setstate__(self.__getstate__())

    def __call__(self, images: Sequence[Any], proposals: Sequence[Any] | None = None) -> list[Found]:
        """Detects in a list of images of any sizes: CHW float in 0..1, or HWC uint8 or uint16, or grey, or paths.

        On a GPU, an image may be any array with DLPack that lies there.
        They run as one batch, as in torchvision, up to `batch_size` and what the file allows. Frames of one batch
        share a size. A model with no RPN needs each image's `proposals`, [R, 4] in its own pixels.

        Returns:
            For each image `boxes` [N, 4] in its own pixels, `labels` [N] and `scores` [N], by falling score.
            An oriented model's are [N, 5], as in `roihead.rotated`.
            Where the model has them, also `masks`, `keypoints` [N, K, 3] with `keypoints_scores` [N, K], and the
            outputs of its own branches.
        """
        if len(getattr(images, "shape", ())) == 3:
            raise ValueError("Predictor takes a list of images. Put a single image in a list")
        if isinstance(images, str | os.PathLike):
            raise ValueError("Predictor takes a list of images. Put a single path in a list")
        if proposals is not None and (
            "proposals" not in self.inputs or len(proposals) != len(images) or self.metadata.tile
        ):
            raise ValueError("proposals are for a model with no RPN, one array for each image, and without tiles")
        self._follow_fork()
        if self.metadata.tile:
            return [self._in_tiles(image, index) for index, image in enumerate(images)]
        frames = (self._frame(image, index) for index, image in enumerate(images))
        runs = itertools.groupby(frames, lambda frame: self._takes_frames and frame.shape)
        step = min(max(self._options["batch_size"], self._runner.min_shape[0]), self._runner.max_shape[0])
        detections: list[Found] = []
        for _, run in runs:
            while batch := list(itertools.islice(run, step)):
                own = None if proposals is None else proposals[len(detections) : len(detections) + len(batch)]
                detections += self._detect(batch) if own is None else self._run(batch, self._mask_form, own)
        return detections

    def stream(self, frames: Iterable[Any], batch_size: int = 4) -> Iterator[Found]:
        """Yields each frame's detections in order, and reads the next batch while one runs.

        Only neighbours of one size share a batch, so a frame gets what it would alone. The source may reuse a buffer in
        the host's memory. One on the GPU is read where it lies, and must stay as it is until its result has come. An
        error comes after the results of the frames before it.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._follow_fork()
        if self.metadata.tile:
            return (self._in_tiles(image, index) for index, image in enumerate(frames))
        return self._stream(iter(frames), min(batch_size, self._runner.max_shape[0]))

    def _stream(self, frames: Iterator[Any], step: int) -> Iterator[Found]:
        with ThreadPoolExecutor(1, "roihead") as worker:
            running: Future[list[Found]] | None = None
            for batch in self._batches(frames, step):
                earlier, running = running, None if isinstance(batch, Exception) else worker.submit(self._detect, batch)
                yield from earlier.result() if earlier else ()
                if isinstance(batch, Exception):
                    raise batch
            yield from running.result() if running else ()

    def _batches(self, frames: Iterator[Any], step: int) -> Iterator[list[Array] | Exception]:
        """An error is the last item."""
        batch: list[Array] = []
        failure = None
        try:
            for index, image in enumerate(frames):
                frame = self._steps.keep(self._frame(image, index))
                if batch and frame.shape != batch[0].shape:
                    yield batch
                    batch = []
                batch.append(frame)
                if len(batch) == step:
                    yield batch
                    batch = []
        except Exception as error:
            failure = error
        yield from filter(None, (batch, failure))

    def _frame(self, image: Any, index: int) -> Array:
        if (gpu := gpu_of(image)) is not None:
            image = self._steps.borrow(image, gpu, index)
        elif isinstance(image, str | os.PathLike):
            image = as_image(read_pixels(Path(image), self.metadata.pixel_format)[:, :, :: -1 if self._bgr else 1])
        frame = as_frame(image, self.metadata.pixel_format, index)
        return as_bytes(frame, self._bgr, index) if self._takes_frames else frame

    def _in_tiles(
        self,
        image: Any,
        index: int = 0,
        done: MutableMapping[int, Found] | None = None,
        progress: Callable[[range], Iterable[int]] = iter,
    ) -> Found:
        if gpu_of(image) is not None:
            raise ValueError(f"image {index} is on a GPU, but tiles are cut in the host's memory")
        metadata, options = self.metadata, self._options
        order = -1 if self._bgr and isinstance(image, str | os.PathLike) else 1  # a file is RGB, but will be reversed
        if isinstance(image, str | os.PathLike):
            image = open_image(Path(image), metadata.pixel_format)
            image = image if isinstance(image, Raster) else as_image(image)
        image = image if isinstance(image, Raster) else Windows(image, metadata.pixel_format, index)
        step = min(options["batch_size"], _TILES_ON_A_CPU) if self.provider == "cpu" else options["batch_size"]
        step = min(max(step, self._runner.min_shape[0]), self._runner.max_shape[0])

        def detect(tiles: list[Any]) -> list[Found]:
            return self._run([self._frame(as_image(tile[:, :, ::order]), index) for tile in tiles], "unpasted")

        grid = Grid(image.shape, metadata.tile or 0, options["overlap"])
        found = detect_in_tiles(image, grid, detect, metadata.kinds, step, done, progress)
        return finished(
            found, grid.size, metadata.kinds, metadata.paste == "aligned", self._mask_form, metadata.mask_threshold
        )

    def _detect(self, frames: list[Array]) -> list[Found]:
        return self._run(frames, self._mask_form)

    def _run(self, frames: list[Array], form: str, proposals: Sequence[Any] | None = None) -> list[Found]:
        batch = Batch.plan(frames, self.metadata, self._runner.min_shape, self._takes_frames, self._bgr)
        if "proposals" in self.inputs:
            if proposals is None:
                raise ValueError("this model has no RPN, so call its Predictor with the images and their proposals")
            batch = batch.with_proposals(proposals, self.metadata.max_proposals or 0)
        self._check_size(batch.shape)
        outputs = self._steps.run(batch)
        counts, originals = outputs.pop("count"), [frame.shape[:2] for frame in frames]
        kinds = {name: kind for name, kind in self.metadata.kinds.items() if name in outputs}
        self._warn_of_limits(counts[: len(frames)].tolist(), originals)
        aligned, results = self.metadata.paste == "aligned", []
        gpu_pastes = isinstance(self._steps, OnGpu) and form in PASTED
        for row, (size, original) in enumerate(zip(batch.sizes, originals, strict=True)):
            found = _in_own_pixels(
                {name: value[row, : counts[row]] for name, value in outputs.items()}, kinds, size, original
            )
            for name in (
                name for name, kind in kinds.items() if kind == "masks" and not (gpu_pastes and name == "masks")
            ):
                found[name] = finish_masks(
                    found[name], found["boxes"], original, aligned, form, self.metadata.mask_threshold
                )
            results.append(found)
        if isinstance(self._steps, OnGpu):
            self._steps.deliver(results, originals, form, aligned, self._on_device)
        return results

    def _warn_of_limits(self, counts: Sequence[int], sizes: Sequence[Sequence[int]]) -> None:
        """Once of each."""
        rule, most, what = (
            self.metadata.resize,
            self.metadata.max_detections,
            "a tile" if self.metadata.tile else "an image",
        )
        assert rule is not None
        notes, cure = {}, "smaller tiles" if self.metadata.tile else "tiles, with --tile or tile="
        if most and max(counts) >= most:
            notes["full"] = (
                f"{what} fills the limit of {most:,} detections. Export with more --detections, or use {cure}"
            )
        for height, width in sizes:
            if max(height, width) >= _FAR * max(size := rule.size_for(height, width)):
                notes["far"] = (
                    f"{what} of {height}x{width} is shrunk to {size[0]}x{size[1]}. For small objects, use {cure}"
                )
        for name in notes.keys() - self._said:
            self._said.add(name)
            warnings.warn(notes[name], stacklevel=2)

    def _check_size(self, shape: tuple[int, ...]) -> None:
        what, axes = ("the frame", slice(1, 3)) if self._takes_frames else ("the resized image", slice(2, 4))
        least, size, most = self._runner.min_shape[axes], shape[axes], self._runner.max_shape[axes]
        if not all(low <= side <= high for low, side, high in zip(least, size, most, strict=True)):
            taken = " to ".join(dict.fromkeys(f"{height}x{width}" for height, width in (least, most)))
            raise ValueError(
                f"{what} is {size[0]}x{size[1]}, but the model takes {taken}. {self._runner.how_to_resize}"
            )


def _place(provider: str | None, device: int | str | None) -> tuple[str | None, int | None]:
    """The provider and the GPU's index."""
    if device is None:
        return provider, None
    if not (match := re.fullmatch(r"(cpu)|cuda|(?:cuda:)?([0-9]+)", str(device))):
        raise ValueError(f"device must be a GPU's number, such as 1 or 'cuda:1', or 'cpu', not {device!r}")
    implied = match[1] or "cuda"
    if provider not in (None, implied):
        raise ValueError(f"the device {device!r} contradicts the provider {provider!r}")
    return implied, int(match[2]) if match[2] else None


def _in_own_pixels(found: Found, kinds: dict[str, str], size: Size, original: tuple[int, ...]) -> Found:
    """One image's detections in its own pixels, and in torchvision's form."""
    y, x = np.divide(original, size)
    result = {"boxes": found.pop("boxes"), "labels": found.pop("labels").astype(np.int64), **found}
    for name in (name for name, kind in kinds.items() if kind != "masks"):
        ratios = [x, y, x, y] if kinds[name] == "boxes" else [x, y] + [1] * (result[name].shape[-1] - 2)
        result[name] = (
            rotated.scaled(result[name], x, y)
            if kinds[name] == "oriented"
            else result[name] * np.array(ratios, np.float32)
        )
    if "keypoints" in found:
        points, scores = np.split(result["keypoints"], [2], axis=2)
        result["keypoints"] = np.concatenate([points, np.ones_like(scores)], axis=2)
        result["keypoints_scores"] = scores[:, :, 0]
    return result
