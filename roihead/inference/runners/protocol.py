"""What Predictor needs of a runtime."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from ...structures.arrays import DeviceArray
from ...structures.metadata import Metadata
from ..cuda import Gpu

Spec = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape
# Who captures CUDA graphs: the runner's caller, the runtime itself during any launch, or nobody.
Graphs = Literal["caller", "runtime", "none"]


class LayerTime(NamedTuple):
    """One run of one layer."""

    parts: list[str]  # as in inference/parts.py. It is empty if the layer's name does not tell
    seconds: float


class Profile(NamedTuple):
    """Where the time of some work went."""

    layers: list[LayerTime]  # in the order in which they ran
    seconds_outside: float  # outside the runtime


class NoProfilerError(Exception):
    """Raised by a runtime that cannot time its layers. The message is a sentence for users."""


class Runner(Protocol):
    """An exported model, opened in its runtime."""

    metadata: Metadata
    provider: str
    inputs: list[str]
    outputs: list[str]
    min_shape: tuple[int, ...]  # the limits on the shape of the first input
    max_shape: tuple[int, ...]
    how_to_resize: str  # advice for an image outside those shapes
    gpu: Gpu | None  # set for a GpuRunner, and None for a HostRunner

    def profile(self, work: Callable[[], object]) -> Profile:
        """Calls `work`, which uses this runner, once to warm up and once to time. May raise `NoProfilerError`."""


class HostRunner(Runner, Protocol):
    """A runner that takes and returns NumPy arrays."""

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class GpuRunner(Runner, Protocol):
    """A runner that works on memory on a GPU, which its caller owns."""

    graphs: Graphs
    cuda_graphs_may_use_host: bool  # whether a CUDA graph that reads the host's memory is safe to replay

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]: ...

    def bind(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Returns a function that launches the model on the GPU's stream, without waiting for it.

        It uses the runner's shared execution context. So the function, and any CUDA graph that was captured from it,
        is valid only until the next call of `bind` or `output_specs`.
        """

    def bind_new_context(self, tensors: Mapping[str, DeviceArray]) -> Callable[[], None] | None:
        """Does what `bind` does on a new context, which stays valid. Returns None if it cannot have one now."""
