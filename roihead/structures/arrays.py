"""Arrays in a GPU's memory, which are exchanged by DLPack, and calls of kernels on those and on NumPy arrays."""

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

# DLPack's device types, type codes and special streams.
_CUDA = 2
_CUDA_MANAGED = 13
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
NO_SYNC = -1  # the consumer asks for no synchronisation, and does not name its stream
DEFAULT_STREAM = 1  # CUDA's legacy default stream, which is 1 both in DLPack and in CUDA's driver
PER_THREAD_STREAM = 2  # the calling thread's default stream, likewise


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


# A private prototype, because setting `argtypes` on `ctypes.pythonapi`'s function would affect other libraries.
_GetPointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_capsule_pointer = _GetPointer(("PyCapsule_GetPointer", ctypes.pythonapi))


def _tensor_in_capsule(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a contiguous array, in elements."""
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array in a GPU's memory. `torch.from_dlpack`, `cupy.from_dlpack` and their like take it without a copy."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: int
    owner: Any = dataclasses.field(repr=False)  # this reference keeps the memory alive
    # Is given each consumer's stream or NO_SYNC, and makes that stream wait until the values have been written.
    share_with: Callable[[int], None] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def from_dlpack(cls, array: Any, stream: int) -> "DeviceArray":
        """Wraps another library's array without a copy. Its values are then ready for work on `stream`."""
        # The capsule is never marked as consumed, so it releases the array when it is collected.
        capsule = array.__dlpack__(stream=stream)
        tensor = _tensor_in_capsule(capsule)
        shape = tuple(tensor.shape[: tensor.ndim])
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
        dtype = f"{_TYPE_NAMES.get(tensor.code, 'other')}{tensor.bits}"
        return cls(tensor.data + tensor.byte_offset, dtype, shape, strides, tensor.device_id, capsule)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def row(self, index: int) -> "DeviceArray":
        """Returns the view `self[index : index + 1]`."""
        address = self.address + index * self.strides[0] * np.dtype(self.dtype).itemsize
        return dataclasses.replace(self, address=address, shape=(1, *self.shape[1:]))

    def transpose(self, *axes: int) -> "DeviceArray":
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return dataclasses.replace(self, shape=shape, strides=strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared on its own GPU. Import it there, and then copy it")
        if self.share_with:
            self.share_with(stream or DEFAULT_STREAM)
        # Building a DLPack capsule needs C code. So the GPU's address is wrapped as a NumPy array, NumPy builds the
        # capsule without reading the memory, and the capsule's device is then corrected. The array must be contiguous.
        capsule = host_view(self.address, self.dtype, self.shape, owner=self).__dlpack__()
        tensor = _tensor_in_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


Array = NDArray[Any] | DeviceArray


def gpu_of(array: Any) -> int | None:
    """Returns the index of the GPU that another library's array is on, or None if it is not on one."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    device_type, index = array.__dlpack_device__()
    return int(index) if device_type in (_CUDA, _CUDA_MANAGED) else None


def host_view(address: int, dtype: str, shape: Sequence[int], owner: object) -> NDArray[Any]:
    """Returns a contiguous NumPy array at `address`, in memory that `owner` keeps alive."""
    # The False after the address means that the array is not read-only.
    interface = {"version": 3, "data": (address, False), "typestr": np.dtype(dtype).str, "shape": tuple(shape)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@functools.cache  # NumPy takes longer to name a dtype than a small kernel takes to run
def dtype_name(dtype: object) -> str:
    """Returns the name of the dtype of an `Array`."""
    return str(dtype)


def kernel_view(array: Array, batched: bool = False) -> Tensor:
    """Describes an array to a kernel. With `batched`, it is described as a batch of one."""
    if isinstance(array, DeviceArray):
        address = array.address
        strides = array.strides
    else:
        address = array.ctypes.data
        strides = tuple(stride // array.itemsize for stride in array.strides)
    if batched:
        return Tensor.of(address, dtype_name(array.dtype), (1, *array.shape), (0, *strides))
    return Tensor.of(address, dtype_name(array.dtype), array.shape, strides)


@functools.lru_cache(maxsize=64)
def get_kernel(op: str, attributes: tuple[float, ...], on_cuda: bool, threads: int = 1) -> Kernel:
    """Returns the kernel of an op whose attributes are single numbers."""
    return Kernel(op_table()[op], [[value] for value in attributes], on_cuda, threads)


def run_on_host(
    op: str,
    attributes: tuple[float, ...],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    threads: int = 1,
    outputs_are_zero: bool = False,
) -> None:
    """Runs an op's CPU kernel, which writes into `outputs`. `outputs_are_zero` is as in `Kernel.run`."""
    kernel = get_kernel(op, attributes, on_cuda=False, threads=threads)
    workspace = np.empty(kernel.workspace_bytes(inputs), np.uint8)
    kernel.run(inputs, outputs, workspace.ctypes.data, outputs_are_zero=outputs_are_zero)
