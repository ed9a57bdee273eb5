"""This machine's GPUs, as NVML reports them or as they were declared."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from muster.errors import MusterError
from muster.formats.gpu_names import class_of_product

# NVML's bits for slowing down: by hardware, for heat in software or hardware, or by a power brake.
_HEAT_OR_BRAKE = 0x08 | 0x20 | 0x40 | 0x80
_VISIBLE = "CUDA_VISIBLE_DEVICES"
LOST = "does not answer"


class Device(Struct, frozen=True):
    id: str  # For records. A UUID where there is one, since numbers can shift.
    label: str  # As in nvidia-smi.
    gpu_class: str
    memory_mib: int | None = None
    number: str = ""  # For CUDA_VISIBLE_DEVICES, where many programs cannot read a UUID.


class DeviceReading(Struct, frozen=True):
    """What a device says of itself. None is for what it does not know."""

    pids: tuple[int, ...] = ()  # Of the processes that compute on it.
    busy: float | None = None  # From 0 to 1.
    celsius: float | None = None
    throttled: bool = False
    fault: str = ""  # Why it must not be used.


class Gpus:
    """GPUs taken on trust. Nothing is known about what runs on them."""

    change = False  # Whether one reading can differ from the last.

    def __init__(self, declared: Mapping[str, int]) -> None:
        classes = [gpu_class for gpu_class, count in declared.items() for _ in range(count)]
        numbers = _confined_to() or [str(number) for number in range(len(classes))]
        if len(numbers) < len(classes):
            raise MusterError(
                f"--gpus declares {len(classes)} GPUs, but {_VISIBLE} lists {len(numbers)}."
            )
        self.devices = [
            Device(str(i), f"GPU {numbers[i]}", name, number=numbers[i])
            for i, name in enumerate(classes)
        ]

    def read(self, device: Device) -> DeviceReading:
        return DeviceReading()


class DetectedGpus(Gpus):
    """A GPU in MIG mode counts as its slices, and each profile is a class."""

    change = True

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            cards = [list(_devices_of(index)) for index in range(pynvml.nvmlDeviceGetCount())]
            found, cause = [pair for card in cards for pair in card], "the driver lists none"
            if found and _VISIBLE in os.environ:
                found, cause = _listed(cards), f"{_VISIBLE} is empty"
            if not all(cards):  # CUDA skips a card that it cannot open, so the numbers shift.
                found = [(replace(device, number=""), handle) for device, handle in found]
        except pynvml.NVMLError as error:
            found, cause = [], str(error)
        if not found:
            raise MusterError(
                f"No NVIDIA GPU was found ({cause}). Check `nvidia-smi`, "
                "or declare GPUs with --gpus CLASS=N, such as --gpus h100=8."
            )
        self.devices = [device for device, _ in found]
        self._handles = dict(found)
        self._errors: dict[Device, int] = {}  # The fewest that each has shown.

    def read(self, device: Device) -> DeviceReading:
        handle = self._handles[device]
        try:
            pids = [process.pid for process in _processes(handle)]
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
            pids = []
        except pynvml.NVMLError:
            return DeviceReading(fault=LOST)
        rates = _if_known("UtilizationRates", handle)
        slowdowns = _if_known("CurrentClocksEventReasons CurrentClocksThrottleReasons", handle) or 0
        return DeviceReading(
            pids=tuple(pids),
            busy=None if rates is None else rates.gpu / 100,
            celsius=_if_known("TemperatureV Temperature", handle, pynvml.NVML_TEMPERATURE_GPU),
            throttled=bool(slowdowns & _HEAT_OR_BRAKE),
            fault=self._memory_fault(device),
        )

    def _memory_fault(self, device: Device) -> str:
        """A reset clears the count of errors. Those from before this server are let pass."""
        handle = self._handles[device]
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if (errors := _if_known("TotalEccErrors", handle, *kind)) is not None:
            self._errors[device] = min(errors, self._errors.get(device, errors))
            if errors > self._errors[device]:
                return "has had an uncorrectable ECC error, and needs a reset"
        *_, failed = _if_known("RemappedRows", handle) or [False]
        return "could not remap a row of its memory" if failed else ""


def _confined_to() -> list[str]:
    """NVML ignores this variable, but whoever set it for the server meant it."""
    return os.environ.get(_VISIBLE, "").replace(",", " ").split()


def _listed(cards: list[list[tuple[Device, Any]]]) -> list[tuple[Device, Any]]:
    def named(name: str) -> set[Device]:
        devices = {
            device
            for index, card in enumerate(cards)
            for device, _ in card
            if name == str(index) or (not name.isdecimal() and device.id.startswith(name))
        }
        if not devices:
            raise MusterError(f"{_VISIBLE} lists {name}, which is none of this machine's GPUs.")
        return devices

    wanted = set[Device]().union(*map(named, _confined_to()))
    return [pair for card in cards for pair in card if pair[0] in wanted]


def _processes(handle: Any) -> list[Any]:
    """Older drivers have only the earlier form of this call, or neither."""
    for version in ("v3", "v2"):
        with contextlib.suppress(pynvml.NVMLError_FunctionNotFound):
            return list(getattr(pynvml, f"nvmlDeviceGetComputeRunningProcesses_{version}")(handle))
    return []


def _if_known(spellings: str, *arguments: object) -> Any:
    """Ask what a device may decline to say, by each name that versions of NVML have for it."""
    for name in spellings.split():
        if query := getattr(pynvml, f"nvmlDeviceGet{name}", None):
            with contextlib.suppress(pynvml.NVMLError):
                return query(*arguments)
    return None


def _devices_of(index: int) -> Iterator[tuple[Device, Any]]:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError:
        return  # Broken, or closed to this process. The others are still of use.
    mig_modes = _if_known("MigMode", card)
    if not mig_modes or mig_modes[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield replace(_describe(card, f"GPU {index}"), number=str(index)), card
        return
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(pynvml.NVMLError_NotFound):
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)
            yield _describe(handle, f"GPU {index} slice {number}"), handle


def _describe(handle: Any, label: str) -> Device:
    memory = _if_known("MemoryInfo", handle)  # Some share the machine's.
    memory_mib = None if memory is None else memory.total // 2**20
    gpu_class = class_of_product(pynvml.nvmlDeviceGetName(handle))
    return Device(pynvml.nvmlDeviceGetUUID(handle), label, gpu_class, memory_mib)
