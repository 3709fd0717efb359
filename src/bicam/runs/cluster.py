"""A job on Ray Data: one model per worker or GPU, and the rows come back to the driver."""

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import pyarrow as pa
import torch

from bicam.errors import BicamError, failing_as, import_extra
from bicam.images import chunks
from bicam.runs.job import Job

LOCAL = "local"
_BATCHES_PER_TASK = 4


class _Worker:
    def __init__(self, shared: Any, device: str) -> None:
        import ray

        self.job, self.tasks = ray.get(shared[0])
        self.job.model.module.to(device)

    def __call__(self, numbers: pa.Table) -> pa.Table:
        items = [item for number in numbers["task"].to_pylist() for item in self.tasks[number]]
        return pa.concat_tables(self.job.tables(items))


@contextmanager
def connected(address: str, **options: Any) -> Iterator[Any]:
    """Ray, started for this run unless the caller has started it."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:  # Ray has no authentication by default, so stay on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = import_extra("ray", "ray")
    import_extra("ray.data", "ray")
    if ray.is_initialized():
        yield ray
        return
    own = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == LOCAL else {}
    # Even with the dashboard and reporting off, Ray starts the dashboard's process, which asks the
    # clouds' metadata addresses where it is. No option stops that, and Ray Data needs none of it.
    no_api_server = mock.patch("ray._private.node.Node.start_api_server")
    with failing_as(f"cannot reach Ray at {address}"), no_api_server:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own, **options)
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    try:
        yield ray
    finally:
        ray.shutdown()


def tables_on_ray(job: Job, items: Sequence[tuple[str, Any]], address: str) -> Iterator[pa.Table]:
    with connected(address) as ray:
        resources = ray.cluster_resources()
        gpus, cpus = int(resources.get("GPU", 0)), int(resources.get("CPU", 1))
        threads = max(1, min(4, cpus // max(gpus, 2)))
        workers = gpus or cpus // threads
        size = min(job.batch_size * _BATCHES_PER_TASK, -(-len(items) // workers))
        tasks = list(chunks(items, size))
        if job.model.device != torch.device("cpu"):
            job = copy.deepcopy(job)
            job.model.module.cpu()
        numbers = ray.data.from_arrow([pa.table({"task": [n]}) for n in range(len(tasks))])
        rows = numbers.map_batches(
            _Worker,
            fn_constructor_args=([ray.put((job, tasks))], "cuda" if gpus else "cpu"),
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(tasks))),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=threads,
            num_gpus=1 if gpus else 0,
        )
        try:
            for table in rows.iter_batches(batch_size=None, batch_format="pyarrow"):
                yield table.cast(job.schema)
        except ray.exceptions.RayError as error:
            cause = [line for line in str(error).splitlines() if "Error" in line] or [repr(error)]
            raise BicamError(f"a Ray worker failed: {cause[-1].strip()}") from error
