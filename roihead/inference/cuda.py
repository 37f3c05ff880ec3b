"""One GPU's streams, memory and graphs, through the driver's API in NVIDIA's cuda-bindings."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_POOL_KEEPS = 1 << 30  # bytes of freed results, for later ones
_DEFAULT_STREAM = 1


@dataclass(eq=False)
class Handle:
    """Something of the driver's, which is released when this goes."""

    value: Any
    size: int = 0

    def __int__(self) -> int:
        return int(self.value)


class Gpu:
    """Every method but `current` is for use within that one.

    Attributes:
        stream: runs the model.
        intake: brings frames, so that they arrive while the model runs or is being captured.
    """

    def __init__(self, index: int | None) -> None:
        """By default it is the thread's current GPU."""
        try:
            from cuda.bindings import driver
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("this needs cuda-bindings. Install roihead's extra `gpu` or `rtx`") from error
        self._driver = driver
        try:
            self.call("cuInit", 0)
        except RuntimeError as error:  # also where there is no driver to load
            raise RuntimeError(f"no NVIDIA GPU is usable ({str(error).strip().splitlines()[0][:80]})") from error
        if index is None:
            index = int(self.call("cuCtxGetDevice")) if int(self.call("cuCtxGetCurrent")) else 0
        if index >= (count := self.call("cuDeviceGetCount")):
            raise ValueError(f"there is no GPU {index}. They are numbered from 0, and there are {count}")
        self.index = index
        self._context = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", index))  # every library's
        self._pool: Handle | None = None
        with self.current():
            flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream, self.intake = (
                self._own(self.call("cuStreamCreate", flags), "cuStreamDestroy") for _ in range(2)
            )

    def call(self, function: str, *arguments: Any) -> Any:
        plain = (value.value if isinstance(value, Handle) else value for value in arguments)
        status, *results = getattr(self._driver, function)(*plain)
        if status:
            raise RuntimeError(f"{function} failed: {status.name}")
        return results[0] if len(results) == 1 else results

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's GPU, for every library, and then puts back whichever was."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def _own(self, value: Any, release: str, size: int = 0) -> Handle:
        handle = Handle(value, size)
        weakref.finalize(handle, _release, self._driver, self._context, release, value).atexit = False
        return handle

    def memory(self, size: int) -> Handle:
        return self._own(self.call("cuMemAlloc", max(size, 1)), "cuMemFree", size=size)

    def pinned(self, size: int) -> Handle:
        return self._own(self.call("cuMemAllocHost", max(size, 1)), "cuMemFreeHost", size=size)

    def pooled(self, size: int, done: Handle) -> Handle:
        """Memory for work on `stream`, with no sync to get it or to free it.

        It is freed after the event `done` and after the default stream's work, as its takers' own memory would be.
        """
        driver = self._driver
        if self._pool is None:
            properties = driver.CUmemPoolProps()
            properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            properties.location.id = self.index
            self._pool = self._own(self.call("cuMemPoolCreate", properties), "cuMemPoolDestroy")
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self.call("cuMemPoolSetAttribute", self._pool, threshold, driver.cuuint64_t(_POOL_KEEPS))
        address = self.call("cuMemAllocFromPoolAsync", max(size, 1), self._pool, self.stream)
        handle = Handle(address, size)
        weakref.finalize(handle, self._free_after, address, done).atexit = False
        return handle

    def _free_after(self, address: Any, done: Handle) -> None:
        self.wait_on(_DEFAULT_STREAM, done)
        _release(self._driver, self._context, "cuMemFreeAsync", address, _DEFAULT_STREAM)

    def event(self) -> Handle:
        flags = int(self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self._own(self.call("cuEventCreate", flags), "cuEventDestroy")

    def wait_on(self, stream: Handle | int, event: Handle) -> None:
        """The stream waits, and the host does not."""
        with self.current():
            self.call("cuStreamWaitEvent", stream, event, 0)

    def copy(self, to: int, source: int, size: int, stream: Handle) -> None:
        if size:
            self.call("cuMemcpyAsync", to, source, size, stream)

    def capture(self, launch: Callable[[], None], may_use_host: bool) -> Callable[[], None] | None:
        """Returns a replay of what `launch` puts on `stream`, or None if it cannot be replayed. Nothing runs."""
        self.call("cuStreamBeginCapture", self.stream, self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            try:
                launch()
            finally:
                graph = self._own(self.call("cuStreamEndCapture", self.stream), "cuGraphDestroy")
            if not may_use_host and self._uses_host(graph):
                return None
            runnable = self._own(self.call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        except RuntimeError:  # it waited for the GPU
            return None
        return functools.partial(self._replay, runnable, launch)

    def _replay(self, runnable: Handle, launch: object) -> None:
        """`launch` is here to be kept alive, since it may own memory that the graph uses."""
        self.call("cuGraphLaunch", runnable, self.stream)

    def _uses_host(self, graph: Handle) -> bool:
        kinds, device = self._driver.CUgraphNodeType, self._driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        _, count = self.call("cuGraphGetNodes", graph, 0)
        for node in self.call("cuGraphGetNodes", graph, count)[0]:
            kind = self.call("cuGraphNodeGetType", node)
            if kind == kinds.CU_GRAPH_NODE_TYPE_HOST:
                return True
            if kind == kinds.CU_GRAPH_NODE_TYPE_MEMCPY:
                copy = self.call("cuGraphMemcpyNodeGetParams", node)
                if copy.srcMemoryType != device or copy.dstMemoryType != device:
                    return True
        return False


def _release(driver: Any, context: Any, function: str, *arguments: Any) -> None:
    """From any thread. A failure here can only mean that the GPU is lost, which the next call will report."""
    driver.cuCtxPushCurrent(context)
    getattr(driver, function)(*arguments)
    driver.cuCtxPopCurrent()
