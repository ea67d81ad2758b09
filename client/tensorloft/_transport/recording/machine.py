"""Measuring the CPUs, the memory, the disk and NVIDIA's GPUs."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

import psutil
import pynvml

Values = dict[str, float]

_CGROUP: Final = Path("/sys/fs/cgroup")
_MOST_GPUS: Final = 16


class Machine:
    """Use it from one thread. A share of the CPUs is that since the previous call."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._probes: list[Callable[[], Values]] = [self._cpu, self._memory, _container, _disk]
        self._has_nvml = False
        with suppress(OSError, psutil.Error):
            self._cpu()

    def find_gpus(self) -> None:
        """NVML talks to the driver alone, so it neither begins CUDA nor takes a GPU's memory."""
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._has_nvml = True
            for index, gpu in _visible_gpus():
                probes = _gpu_use, _gpu_memory, _gpu_power
                self._probes += [partial(each, f"gpu/{index}", gpu) for each in probes]

    def measure(self) -> Values:
        """Return what can be read now. A GPU in MIG mode, for one, does not tell its use."""
        values: Values = {}
        for probe in self._probes:
            with suppress(OSError, ValueError, ZeroDivisionError, psutil.Error, pynvml.NVMLError):
                values |= probe()
        return {name: round(value, 2) for name, value in values.items()}

    def close(self) -> None:
        if self._has_nvml:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()

    def _cpu(self) -> Values:
        cores = self._process.cpu_percent() / 100
        return {"cpu/percent": psutil.cpu_percent(), "cpu/process_cores": cores}

    def _memory(self) -> Values:
        own = self._process.memory_info().rss
        return {"memory/percent": psutil.virtual_memory().percent, "memory/process_bytes": own}


def _container() -> Values:
    """A container is killed at its own limit. With none, the file says "max", which raises."""
    limit = int((_CGROUP / "memory.max").read_text(encoding="utf-8"))
    used = int((_CGROUP / "memory.current").read_text(encoding="utf-8"))
    stats = dict(map(str.split, (_CGROUP / "memory.stat").read_text(encoding="utf-8").splitlines()))
    return {"memory/container_percent": 100 * (used - int(stats.get("inactive_file", 0))) / limit}


def _disk() -> Values:
    usage = psutil.disk_usage(os.getcwd())
    return {"disk/percent": usage.percent, "disk/free_bytes": usage.free}


def _visible_gpus() -> Iterator[tuple[int, Any]]:
    """Yield those that `CUDA_VISIBLE_DEVICES` allows, by the numbers that nvidia-smi gives them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [each.strip() for each in (visible or "").split(",")]
    uuids = tuple(each for each in names if each.startswith("GPU-"))
    takes_all = visible is None or visible.startswith("MIG-")
    for index in range(min(pynvml.nvmlDeviceGetCount(), _MOST_GPUS)):
        with suppress(pynvml.NVMLError):  # The job may be denied another job's GPU.
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            is_named = uuids and pynvml.nvmlDeviceGetUUID(gpu).startswith(uuids)
            if takes_all or is_named or str(index) in names:
                yield index, gpu


def _gpu_use(name: str, gpu: Any) -> Values:
    return {f"{name}/percent": pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu}


def _gpu_memory(name: str, gpu: Any) -> Values:
    memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
    percent = 100 * memory.used / memory.total
    return {f"{name}/memory_bytes": memory.used, f"{name}/memory_percent": percent}


def _gpu_power(name: str, gpu: Any) -> Values:
    return {f"{name}/power_watts": pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000}
