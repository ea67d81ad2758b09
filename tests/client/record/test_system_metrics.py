"""Measuring the machine. NVIDIA's bindings are real, and the library under them is a stand-in."""

import shutil
import subprocess
import time

import pytest

from tests.support.server import wait_for

STAND_IN = """
#include <stdio.h>
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) {
    *gpu = index + 1;
    return index == 2 ? 4 /* no permission */ : 0;
}
int nvmlDeviceGetUUID(long gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%ldabc-def", gpu);
    return 0;
}
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { rates[0] = 10 * gpu; return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, unsigned long long *memory) {
    memory[0] = 80ULL << 30, memory[1] = 60ULL << 30, memory[2] = 20ULL << 30;
    return 0;
}
int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) {
    *milliwatts = 250500;
    return gpu == 2 ? 3 /* not supported */ : 0;
}
"""


def test_metrics_are_kept_by_time_and_apart_from_the_curves(loft):
    began = time.time()
    with loft.trial("e", "a") as trial:
        trial.log({"loss": 1}, 1)
        wait_for(lambda: len(trial.system_metrics().get("cpu/percent", ())) >= 2)
    metrics = trial.system_metrics()
    assert {"cpu/process_cores", "memory/percent", "disk/percent"} < set(metrics)
    memory = metrics["memory/process_bytes"]
    assert began < memory.wall_times[0] < memory.wall_times[1] < time.time()
    assert memory.values.min() > 10**7
    [summary] = loft.trials("e")
    assert list(summary.scalars) == ["loss"]


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")
@pytest.mark.parametrize("visible", ["1, 2,3", "GPU-2abc,GPU-4"])
def test_the_jobs_own_gpus_give_what_they_support(loft, job, tmp_path, visible):
    command = "cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    trial = loft.trial("e", "a", capture=False)
    trial.close()
    script = "with tensorloft.connect().trial(NAME, 'a'): input()"
    with job(script, LD_LIBRARY_PATH=str(tmp_path), CUDA_VISIBLE_DEVICES=visible):
        wait_for(trial.system_metrics)
    metrics = trial.system_metrics()
    assert {name: curve.values[0] for name, curve in metrics.items() if "gpu" in name} == {
        "gpu/1/percent": 20,
        "gpu/1/memory_bytes": 20 << 30,
        "gpu/1/memory_percent": 25,
        "gpu/3/percent": 40,
        "gpu/3/memory_bytes": 20 << 30,
        "gpu/3/memory_percent": 25,
        "gpu/3/power_watts": 250.5,
    }
