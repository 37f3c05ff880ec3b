"""What Predictor needs of a runtime."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from ...structures.arrays import DeviceArray
from ...structures.metadata import Metadata
from ..cuda import Gpu

Spec = tuple[str, tuple[int, ...]]  # a tensor's dtype and shape


class Runner(Protocol):
    metadata: Metadata
    provider: str
    inputs: list[str]
    outputs: list[str]
    min_shape: tuple[int, ...]  # shape of the first input
    max_shape: tuple[int, ...]
    how_to_resize: str
    gpu: Gpu | None  # None for a HostRunner


class HostRunner(Runner, Protocol):
    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class GpuRunner(Runner, Protocol):
    max_graphs: int  # how many shapes' CUDA graphs may be kept
    graphs_may_use_host: bool  # whether the host's memory that a launch reads stays as it is

    def output_specs(self, inputs: Mapping[str, Spec]) -> dict[str, Spec]: ...

    def bind(self, tensors: Mapping[str, DeviceArray], for_graph: bool) -> Callable[[], None]:
        """Returns a launch on the GPU's stream, which does not wait. Unless `for_graph`, the next call spoils it."""
