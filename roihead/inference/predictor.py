"""Runs an exported detector on images."""

import collections
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast, overload

from PIL import Image

from .._files import PathLike
from .._hub import local_onnx
from ..data.images import ImageSource, Pixels
from ..data.images.encoded import Encoded
from ..data.images.forms import ImageFile, has_bgr_order
from ..data.sample_reader import SampleReader
from ..structures.arrays import Array
from ..structures.dataset import Sample
from ..structures.detections import Detections
from ..structures.kinds import kind_named
from ..structures.limits import MAX_SIDE
from ..structures.mask_forms import PASTED
from ..structures.metadata import Metadata, Size
from ..structures.selection import Classes, ScoreThresholds, Selection, best_scores
from .batch import Batch
from .forking import keep_open_in_children
from .frame_reader import FrameReader
from .frames import is_single_image
from .input_checks import check_image_size, check_input_shape, checked_reader, describe_full, describe_shrinking
from .on_gpu import OnGpu
from .on_host import OnHost
from .options import PredictorOptions, thread_count
from .outputs import detections_of_image
from .runners import open_runner
from .runners.protocol import GpuRunner, HostRunner
from .streaming import stream_batches
from .thresholds import choose_selection, threshold_inputs
from .tiles import DEFAULT_OVERLAP, MIN_TILE_SIDE, Grid, TileLog, detect_in_tiles, detect_tile_batch, overlap_in_pixels
from .user_warnings import ShrunkImageWarning, warn_user
from .video_stream import stream_results

_MAX_TILE_BATCH_ON_CPU = 4  # on a CPU, a larger batch takes more memory and is no faster
# The attributes that `_open` sets. They belong to one process, so a pickle leaves them out.
_PROCESS_ATTRIBUTES = ("runner", "_executor", "_process_id", "metadata", "inputs", "outputs", "provider")


class Predictor:
    """Runs an ONNX file in ONNX Runtime, or an engine in TensorRT. It needs no torch, and threads may share it.

    With torch it also runs an AOTInductor package.

    Args:
        path: the ONNX file, the engine or the package, or hf://owner/name.
        masks: the form of a Mask R-CNN's masks. By default "float", or "rle" with tiles.
            "float" is torchvision's: probabilities [N, 1, H, W].
            "bool" is True where the probabilities reach the file's threshold, which is usually 0.5.
            "rle" gives the bool masks as COCO's run-length dicts, and "polygons" gives them as COCO's polygons.
            "labels" is one int32 [H, W] image that numbers the detections from 1, where the higher score wins.
            "unpasted" is the probabilities within each box, [N, 1, M, M].
        provider: "cuda" or "cpu". By default CUDA where it is installed. A requested provider must start.
        score_thresh, classes: the defaults of the arguments of each call.
        nms_thresh: for a file that takes its thresholds as inputs. By default the model's.
        device: the GPU, as 1 or "cuda:1", or "cpu". By default the thread's current GPU, which is never changed.
        bgr: whether arrays have their channels in reverse, as OpenCV's do.
        on_device: on a GPU, leaves the results' arrays there, for `torch.from_dlpack` and its like.
        cuda_graphs: whether shapes that recur get CUDA graphs, and the sessions or execution contexts that hold them.
        batch_size: how many images of a call may run at once, which bounds its memory.
        threads: how many CPU threads a call may use. By default OMP_NUM_THREADS, or else one for each core.
        tile: detects in square tiles of this side, in the image's pixels, and merges them. By default the tile that
            the model was trained on, if any. 0 turns tiles off. An image far larger than those that the model was
            trained on is refused unless it has tiles, or this is 0.
        overlap: how far neighbouring tiles overlap, in pixels. A value below 1 is a share of a tile's side.
        bands: the image's bands that the model gets, from 1. By default those that the file records.
        value_range: the values of black and of white, such as (0, 4095). By default those that the file records.

    Attributes:
        class_names: the class name of each label, or None if the file records no names.
        metadata: the file's metadata, with the keys of docs/export.md as attributes.
        selection: the detections that `score_thresh` and `classes` keep.
        inputs, outputs: the names of the file's tensors.
        provider: what the model runs on: "cuda", "cpu" or "tensorrt". The logger `roihead` also reports this.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        masks: str | None = None,
        provider: str | None = None,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
        nms_thresh: float | None = None,
        device: int | str | None = None,
        bgr: bool = False,
        on_device: bool = False,
        cuda_graphs: bool = True,
        batch_size: int = 16,
        threads: int | None = None,
        tile: int | None = None,
        overlap: float = DEFAULT_OVERLAP,
        bands: Sequence[int] | None = None,
        value_range: Sequence[float] | None = None,
    ) -> None:
        path = local_onnx(path)
        self._options = PredictorOptions(
            path=Path(path).absolute(),
            masks=masks,
            provider=provider,
            score_thresh=score_thresh,
            classes=list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else classes,
            nms_thresh=nms_thresh,
            device=device,
            bgr=bgr,
            on_device=on_device,
            cuda_graphs=cuda_graphs,
            batch_size=batch_size,
            threads=thread_count(threads),
            tile=tile,
            overlap=overlap,
            bands=bands,
            value_range=value_range,
        )
        self._has_warned_of_shrinking = False
        self._open(Path(path))
        self.class_names = self.metadata.class_names

    def _open(self, path: Path) -> None:
        """Opens the file in this process, checks the options against it, and chooses the executor of its batches."""
        options = self._options
        self.runner = open_runner(path, options.for_runner())
        self.metadata: Metadata = options.override(self.runner.metadata)
        self.inputs = list(self.runner.inputs)
        self.outputs = list(self.runner.outputs)
        self.provider = self.runner.provider
        if self.metadata.kind != "detector":
            raise ValueError(f"{path} holds a bare RoIHead, which takes features. Predictor needs a whole detector")
        for name in self.metadata.kinds.values():
            kind_named(name)  # raises for a custom kind that this process lacks
        if self.metadata.tile:
            if options.on_device or not MIN_TILE_SIDE <= self.metadata.tile <= MAX_SIDE:
                raise ValueError(
                    f"a tile needs a side of {MIN_TILE_SIDE} to {MAX_SIDE:,}, and its results stay on the host"
                )
            overlap_in_pixels(options.overlap, self.metadata.tile)  # raises if it is too large
        self._mask_form = options.masks or ("rle" if self.metadata.tile else "float")
        self._takes_frames = "frames" in self.inputs
        self.selection = choose_selection(self.metadata, self.inputs, options, None, None)
        self._executor: OnGpu | OnHost
        if self.runner.gpu:
            self._executor = OnGpu(cast(GpuRunner, self.runner), self.runner.gpu)
        else:
            self._executor = OnHost(cast(HostRunner, self.runner), options.threads)
        keep_open_in_children(self._executor)
        # This is set last. Until then a forked child must not take its parent's session for its own, whether in another
        # thread or after the file failed to open.
        self._process_id = os.getpid()
        logging.getLogger("roihead").info("%s runs on the provider %s", path, self.provider)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the runtime out of a pickle. Unpickling opens the file again from the path and the options."""
        return {name: value for name, value in vars(self).items() if name not in _PROCESS_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._options.path)

    def __copy__(self) -> "Predictor":
        """A shallow copy shares the runtime."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def _reopen_after_fork(self) -> None:
        """Opens the file again in a forked child, which lacks the threads of its parent's session."""
        if self._process_id != os.getpid():
            if self.provider != "cpu":
                raise RuntimeError("CUDA does not work after a fork. Start the processes with the method 'spawn'")
            self._open(self._options.path)

    @overload
    def __call__(
        self,
        images: ImageFile | Image.Image,
        proposals: Any = None,
        *,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
    ) -> Detections: ...

    @overload
    def __call__(
        self,
        images: Sequence[Any],
        proposals: Sequence[Any] | None = None,
        *,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
    ) -> list[Detections]: ...

    @overload
    def __call__(
        self,
        images: Any,
        proposals: Any = None,
        *,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
    ) -> Any: ...

    def __call__(
        self,
        images: Any,
        proposals: Any = None,
        *,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
    ) -> Any:
        """Detects in one image, or in a list of images of any sizes.

        A list runs as one batch, as in torchvision, up to `batch_size` and what the file allows.

        Args:
            images: each is a path, a file's bytes, a PIL image, or an array: CHW float in 0..1, HWC uint8 or uint16,
                or grey. On a GPU, it may be any array with DLPack that lies there.
            proposals: for a model with no RPN, [R, 4] boxes for each image, in its own pixels.
            score_thresh: keeps the detections that score above it. It is a number, a dict of them by class, or "best"
                for those that `roihead train` stored. One below the file's own needs a file of `--threshold-inputs`.
            classes: keeps only these classes, by name or by label.

        Returns:
            A `Detections` for one image, and a list of them for a list. Each has `boxes` [N, 4] in the image's own
            pixels, `labels` [N] and `scores` [N], by falling score. An oriented model's boxes are [N, 5], as in
            `roihead.rotated`. Where the model has them, there are also `masks`, `keypoints` [N, K, 3] with
            `keypoints_scores` [N, K], each attribute by its name, and the outputs of custom branches.
        """
        selection = self._select(score_thresh, classes)
        if is_single_image(images):
            [detections] = self._detect_list([images], None if proposals is None else [proposals], selection)
            return detections
        return self._detect_list(images, proposals, selection)

    def _detect_list(
        self, images: Sequence[Any], proposals: Sequence[Any] | None, selection: Selection
    ) -> list[Detections]:
        if proposals is not None and (
            "proposals" not in self.inputs or len(proposals) != len(images) or self.metadata.tile
        ):
            raise ValueError("proposals are for a model with no RPN, one array for each image, and without tiles")
        self._reopen_after_fork()
        images = list(images)
        reader = self._reader(peers=images)
        if self.metadata.tile:
            return [self._detect_tiled(image, index, reader, selection) for index, image in enumerate(images)]
        frames = (reader.read(image, index) for index, image in enumerate(images))
        batch_size = self._within_batch_limits(self._options.batch_size)
        results: list[Detections] = []
        # A file that resizes frames itself takes only one size in a batch, so neighbours are grouped by shape. For any
        # other file the key is constant, and all frames form one group.
        for _, group in itertools.groupby(frames, key=lambda frame: frame.shape if self._takes_frames else None):
            while batch := list(itertools.islice(group, batch_size)):
                start = len(results)
                batch_proposals = None if proposals is None else proposals[start : start + len(batch)]
                results += self._run_batch(batch, selection, batch_proposals)
        for image, detections in zip(images, results, strict=True):
            detections.is_bgr = has_bgr_order(image, self._options.bgr)
            self._warn_if_full(_name_in_warnings(image), detections)
        return results

    def stream(
        self,
        frames: Iterable[Any] | PathLike | int,
        batch_size: int = 4,
        *,
        score_thresh: ScoreThresholds | None = None,
        classes: Classes | None = None,
        track: bool = False,
        with_frames: bool = False,
    ) -> Iterator[Any]:
        """Yields each frame's detections in order, and reads the next batch while one runs.

        Only consecutive frames of one size share a batch, so a frame gets the detections that it would get alone. A
        frame in the host's memory is copied, so the source may reuse its buffer. A frame on the GPU is not copied, and
        must stay unchanged until its result has come. An error is raised after the results of the frames before it.

        Args:
            frames: an iterable of images, a video file, a camera's number, or an RTSP or HTTP address. A live source
                drops the frames that come while the model is busy, and never ends: see docs/video.md.
            batch_size: how many frames may run at once. A live source's run one at a time.
            score_thresh, classes: as in a call.
            track: adds the column `track_id`, which is the same for one object in every frame.
            with_frames: yields pairs of a frame and its detections. A video's frame has `pixels`, `number` and `time`.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self._reopen_after_fork()
        selection = self._select(score_thresh, classes)
        detect = functools.partial(self._stream_images, batch_size=batch_size, selection=selection)
        confident = None
        if track:
            confident = functools.partial(Detections.at_least, min_score=selection.override(best_scores(self.metadata)))
        return stream_results(frames, detect, self.metadata, self._options, confident, with_frames)

    def _stream_images(self, frames: Iterable[Any], batch_size: int, selection: Selection) -> Iterator[Detections]:
        reader = self._reader()
        if self.metadata.tile:
            return (self._detect_tiled(image, index, reader, selection) for index, image in enumerate(frames))
        batch_size = min(batch_size, self.runner.max_shape[0])

        # For each frame that has not run yet, its name in warnings and whether it is BGR.
        waiting: collections.deque[tuple[str | None, bool]] = collections.deque()

        def copy_frames() -> Iterator[Array]:
            for index, image in enumerate(frames):
                frame = self._executor.retain(reader.read(image, index))
                waiting.append((_name_in_warnings(image), has_bgr_order(image, self._options.bgr)))
                yield frame

        def detect(batch: list[Array], after_captures: Callable[[], None]) -> list[Detections]:
            results = self._run_batch(batch, selection, after_captures=after_captures)
            for detections in results:
                name, detections.is_bgr = waiting.popleft()
                self._warn_if_full(name, detections)
            return results

        return stream_batches(copy_frames(), batch_size, detect)

    def open_image(self, image: PathLike | Encoded) -> ImageSource:
        """Decodes and checks one image for a later call, so that a bad one does not fail a whole batch."""
        source = self._reader().open(image, 0)
        check_image_size(self.metadata, source.size, str(source.path or "the image"))
        return source

    def min_scores(self, score_thresh: ScoreThresholds | None = None) -> dict[int, float]:
        """Returns by label the lowest score to draw or to save as a label.

        That is `score_thresh`, or else this Predictor's, or else the one that the model stores, or else 0.5.
        """
        scores = self.selection.override(best_scores(self.metadata))
        return Selection.parse(self.metadata, score_thresh, None).override(scores)

    def _default_min_scores(self, selection: Selection) -> dict[int, float] | None:
        """Returns the thresholds for `Detections.plot`, if the model stores any."""
        return selection.override(best_scores(self.metadata)) if self.metadata.class_thresholds else None

    def _select(self, score_thresh: ScoreThresholds | None, classes: Classes | None) -> Selection:
        if score_thresh is None and classes is None:
            return self.selection
        return choose_selection(self.metadata, self.inputs, self._options, score_thresh, classes)

    def reader_for(self, samples: Sequence[Sample], report: Callable[[str], None]) -> SampleReader:
        """Checks the images of a command's job before the work, and returns the reader that opens them.

        Raises if any image is too large for the model, or if many do not fit its range. The reader leaves out a single
        image that does not, and passes the reason to `report`.
        """
        return checked_reader(samples, self.metadata, self._options.value_range is not None, report)

    def detect_tiled(self, image: Any, index: int = 0, log: TileLog | None = None) -> Detections:
        """Detects in the tiles of one image. `index` numbers it in messages, and `log` lets a long job resume."""
        self._reopen_after_fork()
        return self._detect_tiled(image, index, self._reader(), self.selection, log)

    def _detect_tiled(
        self, image: Any, index: int, reader: FrameReader, selection: Selection, log: TileLog | None = None
    ) -> Detections:
        source = reader.open(image, index)
        is_bgr = has_bgr_order(image, self._options.bgr)
        cut_scores = [detections.cut_score for detections in log.finished.values()] if log else []

        def detect(tiles: list[Pixels]) -> list[Detections]:
            frames = [reader.frame_of_pixels(tile, index, is_bgr) for tile in tiles]
            results = self._run_model(frames, selection)
            cut_scores.extend(detections.cut_score for detections in results)
            return results

        grid = Grid(source.size, self.metadata.tile or 0, self._options.overlap)
        detections = detect_in_tiles(
            source, grid, detect, self.metadata, self._mask_form, self.tile_batch_size, log, selection.apply
        )
        detections.min_scores = self._default_min_scores(selection)
        detections.is_bgr = is_bgr
        detections.cut_score = max((score for score in cut_scores if selection.misses(score)), default=None)
        self._warn_if_full(_name_in_warnings(image), detections)
        return detections

    @property
    def options(self) -> PredictorOptions:
        """The constructor's arguments."""
        return self._options

    @property
    def tile_batch_size(self) -> int:
        """How many tiles run at once."""
        batch_size = self._options.batch_size
        if self.provider == "cpu":
            batch_size = min(batch_size, _MAX_TILE_BATCH_ON_CPU)
        return self._within_batch_limits(batch_size)

    def detect_some_tiles(self, image: ImageSource, tiles: Sequence[int]) -> dict[int, Detections]:
        """Runs one batch of an image's tiles, for a `TileLog` in another process. Blank tiles are left out."""
        reader = self._reader()

        def detect(batch: list[Pixels]) -> list[Detections]:
            return self._run_model([reader.frame_of_pixels(tile, 0, is_bgr=False) for tile in batch], self.selection)

        return detect_tile_batch(image, Grid(image.size, self.metadata.tile or 0, self._options.overlap), detect, tiles)

    def _within_batch_limits(self, batch_size: int) -> int:
        """Clamps a batch size to the range that the file allows."""
        return min(max(batch_size, self.runner.min_shape[0]), self.runner.max_shape[0])

    def _reader(self, peers: Sequence[Any] = ()) -> FrameReader:
        """Returns the reader for one call. `peers` are its images, if it has a list of them."""
        return FrameReader(self.metadata, self._options, self._takes_frames, self._executor.borrow, peers)

    def _run_batch(
        self,
        frames: list[Array],
        selection: Selection,
        proposals: Any = None,
        after_captures: Callable[[], None] = lambda: None,
    ) -> list[Detections]:
        """Runs the model once, and returns each frame's selected detections with their masks pasted."""
        image_sizes = [(frame.shape[0], frame.shape[1]) for frame in frames]
        # Masks for the host are pasted there, since a pasted mask is thousands of times the size of an unpasted one.
        gpu = self._executor if self._options.on_device and isinstance(self._executor, OnGpu) else None
        form_on_host = "unpasted" if gpu and self._mask_form in PASTED else self._mask_form
        min_scores = self._default_min_scores(selection)
        results = []
        for found, size in zip(self._run_model(frames, selection, proposals, after_captures), image_sizes, strict=True):
            detections = self.metadata.paste_masks(selection.apply(found), size, form_on_host)
            detections.min_scores = min_scores
            if not selection.misses(detections.cut_score):
                detections.cut_score = None
            results.append(detections)
        if gpu:
            gpu.move_to_gpu(results, image_sizes, self._mask_form)
        return results

    def _run_model(
        self,
        frames: list[Array],
        selection: Selection,
        proposals: Any = None,
        after_captures: Callable[[], None] = lambda: None,
    ) -> list[Detections]:
        """Runs the model once, and returns all of each frame's detections, with their masks unpasted.

        `selection` only sets the threshold of a file that takes it as an input. `after_captures` is called as soon as
        the rest of the work is sure to capture no CUDA graph.
        """
        metadata = self.metadata
        batch = Batch.plan(frames, metadata, self.runner.min_shape, self._takes_frames, self._options.bgr)
        batch = batch.with_inputs(threshold_inputs(metadata, self.inputs, selection, self._options.nms_thresh))
        if "proposals" in self.inputs:
            if proposals is None:
                raise ValueError("this model has no RPN, so call its Predictor with the images and their proposals")
            batch = batch.with_proposals(proposals, metadata.max_proposals or 0)
        check_input_shape(self.runner, batch.shape, self._takes_frames)
        outputs = self._executor.run(batch, after_captures)

        results = []
        for index, frame in enumerate(frames):
            image_size = frame.shape[0], frame.shape[1]
            detections = detections_of_image(outputs, index, metadata, batch.sizes[index], image_size)
            self._warn_if_shrunk(image_size)
            if metadata.max_detections and len(detections) >= metadata.max_detections:
                detections.cut_score = float(detections.scores.min())
            detections.class_names = self.class_names
            results.append(detections)
        return results

    def _warn_if_shrunk(self, image_size: Size) -> None:
        if not self._has_warned_of_shrinking and (message := describe_shrinking(self.metadata, image_size)):
            self._has_warned_of_shrinking = True
            warn_user(message, ShrunkImageWarning)

    def _warn_if_full(self, name: str | None, detections: Detections) -> None:
        if name and detections.fills_limit():
            warn_user(describe_full(name, self.metadata))


def _name_in_warnings(image: Any) -> str | None:
    """Returns what a warning calls an image. It is None for the sources of commands, which give their own messages."""
    if isinstance(image, ImageSource):
        return None
    return os.fspath(image) if isinstance(image, str | os.PathLike) else "an image"
