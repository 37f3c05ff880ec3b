"""The plan of how frames become a model's inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..structures.arrays import Array, dtype_name
from ..structures.bands import WHITE
from ..structures.limits import check_input_size
from ..structures.metadata import Metadata, Size
from .runners.protocol import Spec

_TOO_LARGE_ADVICE = "Pass fewer images at once, or export the model for smaller ones"
_FLOAT_WHITE = 1  # frames of floats run from 0 for black to 1 for white


@dataclass(frozen=True)
class Batch:
    """Some frames, with the plan of how they become the model's inputs.

    Attributes:
        frames: the images, each [H, W, C].
        shape: the shape of the model's first input. It has room for more images than `frames` if the model's batch size
            is fixed.
        sizes: the height and width of each frame within that input, before padding.
        resizes: for each frame, the attributes of the op resize_frames. Empty for a file that resizes frames itself.
        extra_inputs: the model's further inputs by name, such as proposals and thresholds.
    """

    frames: Sequence[Array]
    shape: tuple[int, ...]
    sizes: Sequence[Size]
    resizes: Sequence[tuple[float, ...]]
    extra_inputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def plan(
        cls, frames: Sequence[Array], metadata: Metadata, min_shape: Sequence[int], takes_frames: bool, bgr: bool
    ) -> "Batch":
        """Works out the size of each frame and of the padded batch. No pixels are touched yet.

        Args:
            min_shape: the smallest shape that the model's first input may have.
            takes_frames: whether the file takes uint8 frames [B, H, W, C] and resizes them itself. All frames must then
                have one shape.
            bgr: whether the frames' channels are in reverse order.
        """
        batch_size = max(len(frames), min_shape[0])
        frame_sizes = [(frame.shape[0], frame.shape[1]) for frame in frames]
        if takes_frames:
            shape = (batch_size, *frames[0].shape)
            check_input_size(shape, _TOO_LARGE_ADVICE)
            return cls(frames, shape, frame_sizes, resizes=[])

        resize = metadata.resize
        assert resize is not None
        sizes = [resize.size_for(height, width) for height, width in frame_sizes]
        max_height = max(min_shape[2], *(height for height, _ in sizes))
        max_width = max(min_shape[3], *(width for _, width in sizes))
        padded_size = metadata.padded((max_height, max_width))
        shape = (batch_size, metadata.channels, *padded_size)
        check_input_size(shape, _TOO_LARGE_ADVICE)
        # `padded_size` is already rounded up as the model needs, so `multiple=1` tells the op to round no further.
        resizes = [
            resize.op_attributes(
                size,
                multiple=1,
                min_padded=padded_size,
                bgr=bgr,
                white=WHITE.get(dtype_name(frame.dtype), _FLOAT_WHITE),
            )
            for frame, size in zip(frames, sizes, strict=True)
        ]
        return cls(frames, shape, sizes, resizes)

    @property
    def takes_frames(self) -> bool:
        """Whether the model takes the raw frames and resizes them itself."""
        return not self.resizes

    def inputs(self) -> dict[str, Spec]:
        """Returns the dtype and shape of each input."""
        specs: dict[str, Spec]
        if self.takes_frames:
            specs = {"frames": ("uint8", self.shape)}
        else:
            specs = {"images": ("float32", self.shape), "image_sizes": ("int32", (self.shape[0], 2))}
        return specs | {name: (array.dtype.name, array.shape) for name, array in self.extra_inputs.items()}

    def with_proposals(self, proposals: Sequence[Any], max_proposals: int) -> "Batch":
        """Adds each frame's [R, 4] proposals, which are in its own pixels."""
        padded = np.zeros((self.shape[0], max_proposals, 4), np.float32)
        counts = np.zeros(self.shape[0], np.int32)
        for index, image_proposals in enumerate(proposals):
            boxes = np.asarray(image_proposals, np.float32)
            if boxes.size == 0:
                continue
            if boxes.shape[1:] != (4,) or len(boxes) > max_proposals:
                raise ValueError(
                    f"proposals must be [R, 4] with R at most {max_proposals:,}, but are {list(boxes.shape)}. "
                    "Give the best, or export with more --proposals"
                )
            y_scale, x_scale = np.divide(self.sizes[index], self.frames[index].shape[:2])
            padded[index, : len(boxes)] = boxes * [x_scale, y_scale, x_scale, y_scale]
            counts[index] = len(boxes)
        return self.with_inputs({"proposals": padded, "proposal_count": counts})

    def with_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> "Batch":
        return dataclasses.replace(self, extra_inputs={**self.extra_inputs, **inputs}) if inputs else self
