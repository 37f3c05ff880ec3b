"""Arrays in a GPU's memory, which come and go by DLPack, and kernels' views of those and of NumPy's."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._table import Kernel, Tensor, op_table

_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's device types
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}  # and its type codes


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Memory on a GPU. `torch.from_dlpack`, `cupy.from_dlpack` and their like take it without a copy."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int
    owner: Any = dataclasses.field(repr=False)  # which keeps the memory alive
    # Makes a stream wait until the values have been written.
    await_on: Callable[[int], None] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def of(cls, array: Any, stream: int) -> "DeviceArray":
        """Another library's array, whose values are ready for work on `stream`."""
        capsule = array.__dlpack__(stream=stream)  # unconsumed, it frees what it holds when it goes
        tensor = _tensor_in(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
        dtype = f"{_KINDS.get(tensor.code, 'other')}{tensor.bits}"
        return cls(tensor.data + tensor.byte_offset, dtype, shape, strides, tensor.device_id, capsule)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def row(self, index: int) -> "DeviceArray":
        """`self[index : index + 1]`."""
        address = self.address + index * self.strides[0] * np.dtype(self.dtype).itemsize
        return dataclasses.replace(self, address=address, shape=(1, *self.shape[1:]))

    def transpose(self, *axes: int) -> "DeviceArray":
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array is only lent, on its own GPU. Take it there, and then copy it")
        if self.await_on and stream != -1:
            self.await_on(stream or 1)  # the default stream
        # NumPy writes the capsule and keeps its owner alive, without ever reading the memory.
        capsule = host_view(self.address, self.dtype, self.shape, self).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


Array = NDArray[Any] | DeviceArray


def gpu_of(array: Any) -> int | None:
    """The GPU that another library's array lies on, if any."""
    kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None


def host_view(address: int, dtype: str, shape: Sequence[int], owner: object) -> NDArray[Any]:
    """A dense array in memory that `owner` keeps alive."""
    interface = {"version": 3, "data": (address, False), "typestr": np.dtype(dtype).str, "shape": tuple(shape)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


_name_of = functools.cache(str)  # NumPy takes longer to name a dtype than a small kernel takes to run


def view(array: Array, batched: bool = False) -> Tensor:
    """With `batched`, as a batch of one."""
    if isinstance(array, DeviceArray):
        address, strides = array.address, array.strides
    else:
        address, strides = array.ctypes.data, tuple(step // array.itemsize for step in array.strides)
    return Tensor.of(address, _name_of(array.dtype), (1,) * batched + array.shape, (0,) * batched + strides)


@functools.lru_cache(maxsize=64)
def kernel(op: str, attributes: tuple[float, ...], on_cuda: bool, threads: int = 1) -> Kernel:
    return Kernel(op_table()[op], [[value] for value in attributes], on_cuda, threads)


def run_on_host(
    op: str, attributes: tuple[float, ...], inputs: Sequence[Tensor], outputs: Sequence[Tensor], threads: int = 1
) -> None:
    chosen = kernel(op, attributes, False, threads)
    workspace = np.empty(chosen.workspace_bytes(inputs), np.uint8)
    chosen.run(inputs, outputs, workspace.ctypes.data)
