"""A job on Ray Data: one model per worker or GPU, and the rows come back to the driver."""

import copy
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import batched
from typing import Any, NamedTuple
from unittest import mock

import pyarrow as pa
import torch

from bicam.errors import BicamError, failing_as, import_extra
from bicam.images.unread import pickling_unread_files
from bicam.runs.job import Job, Task

LOCAL = "local"
_BATCHES_PER_SHARE = 4


class Crew(NamedTuple):
    """A run's workers, and what each one gets."""

    workers: int
    threads: int
    gpus: int
    device: str | None
    """None for the accelerator of the worker's own node, whichever kind that is."""


def crew_for(device: torch.device, resources: dict[str, float], local: bool, stated: bool) -> Crew:
    """A worker per GPU where Ray knows of some, unless the user `stated` that the CPU be used."""
    gpus = 0 if stated and device.type == "cpu" else int(resources.get("GPU", 0))
    cpus = int(resources.get("CPU", 1))
    threads = max(1, min(4, cpus // max(gpus, 2)))
    if gpus:
        return Crew(gpus, threads, 1, None)
    if local and device.type != "cpu":  # Some versions of Ray do not count Apple's GPU.
        return Crew(1, threads, 0, str(device))
    return Crew(cpus // threads, threads, 0, "cpu")


class _Worker:
    def __init__(self, shared: Any, basis: str, device: str | None) -> None:
        import ray

        self.job, self.shares = ray.get(shared[0])
        self.basis = basis
        self.job.model.module.to(device or torch.accelerator.current_accelerator(True) or "cpu")

    def __call__(self, numbers: pa.Table) -> pa.Table:
        tasks = [task for number in numbers["share"].to_pylist() for task in self.shares[number]]
        return pa.concat_tables(self.job.tables(tasks, self.basis))


def own_environment(device: torch.device | None) -> dict[str, str]:
    """For a local instance's processes. Ray has no authentication, so they stay on loopback."""
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if device and device.type == "cuda" and device.index:  # Only the user picks a later GPU.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[device.index] if visible else str(device.index)
        environment["CUDA_VISIBLE_DEVICES"] = chosen
    return environment


@contextmanager
def connected(address: str, device: torch.device | None = None, **options: Any) -> Iterator[Any]:
    """Ray, started for this run unless the caller has started it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    with ExitStack() as undo:
        # Even with the dashboard and reporting off, Ray starts the dashboard's process, which asks
        # the clouds' metadata addresses where it is. No option stops that, and Ray Data needs none
        # of it.
        undo.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        if address == LOCAL:
            options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
            undo.enter_context(mock.patch.dict(os.environ, own_environment(device)))
            # Ray swaps loopback for the LAN's address unless this, which it sets on import, is off.
            undo.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        with failing_as(f"cannot reach Ray at {address}"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        undo.callback(ray.shutdown)
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray


def tables_on_ray(job: Job, tasks: Sequence[Task], basis: str, address: str) -> Iterator[pa.Table]:
    device = job.model.device
    with connected(address, device) as ray:
        crew = crew_for(device, ray.cluster_resources(), address == LOCAL, job.model.stated_device)
        size = min(job.batch_size * _BATCHES_PER_SHARE, math.ceil(len(tasks) / crew.workers))
        shares = [list(share) for share in batched(tasks, size, strict=False)]
        with pickling_unread_files():
            if device.type != "cpu":
                job = copy.deepcopy(job)
                job.model.module.cpu()
            shared = ray.put((job, shares))
        numbers = ray.data.from_arrow([pa.table({"share": [n]}) for n in range(len(shares))])
        rows = numbers.map_batches(
            _Worker,
            fn_constructor_args=([shared], basis, crew.device),
            compute=ray.data.ActorPoolStrategy(size=min(crew.workers, len(shares))),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=crew.threads,
            num_gpus=crew.gpus,
        )
        try:
            for table in rows.iter_batches(batch_size=None, batch_format="pyarrow"):
                yield table.cast(job.schema)
        except ray.exceptions.RayError as error:
            cause = [line for line in str(error).splitlines() if "Error" in line] or [repr(error)]
            raise BicamError(f"a Ray worker failed: {cause[-1].strip()}") from error
