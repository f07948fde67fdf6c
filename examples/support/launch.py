"""Running a job as several processes, through `jax.distributed`."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

import jax

from examples.support.common import UsageError, integer_from

_LOOPBACK = "127.0.0.1"


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds `--processes`, `--coordinator` and `--process-id`."""
    add = parser.add_argument_group("several processes, each with --devices devices").add_argument
    add("--processes", type=integer_from(1), default=1, help="started on this machine, unless --coordinator is given")
    add("--coordinator", metavar="HOST:PORT", help="under a cluster's launcher: where process 0 listens")
    add("--process-id", type=integer_from(0), help="under a cluster's launcher: this process's rank")


def check_options(options: argparse.Namespace) -> None:
    """Raises `UsageError` for options with which the processes would wait for one another in vain."""
    if (options.coordinator is None) != (options.process_id is None):
        raise UsageError("--coordinator and --process-id go together; leave both out to start the processes here")
    if options.coordinator is not None:
        host, _, port = options.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"--coordinator must be HOST:PORT, got {options.coordinator}")
        if options.process_id >= options.processes:
            raise UsageError(f"--process-id must be below --processes, {options.processes}, got {options.process_id}")


def join(options: argparse.Namespace) -> None:
    """Connects this process to the others. Call it before any other use of JAX."""
    jax.config.update("jax_num_cpu_devices", options.devices)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process_id,
        cluster_detection_method="deactivate",
        # By default the coordinator listens on every interface.
        coordinator_bind_address=options.coordinator if options.coordinator.startswith(f"{_LOOPBACK}:") else None,
    )
    if (found := jax.local_device_count("cpu" if options.backend == "interpret" else None)) != options.devices:
        raise UsageError(
            f"--devices is {options.devices}, but process {options.process_id} finds {found}; "
            "change it, or choose each process's GPUs with CUDA_VISIBLE_DEVICES"
        )


def run_workers(command: Sequence[str], processes: int, devices: int) -> int:
    """Runs `command` once for each process, with `--coordinator`, `--process-id`, and `devices` GPUs of its own.

    Returns:
      0 if all succeed. Otherwise 1, as soon as one fails: the others would wait for it, so they are stopped.
    """
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        coordinator = f"{_LOOPBACK}:{probe.getsockname()[1]}"
    workers: list[subprocess.Popen[bytes]] = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for rank in range(processes):
            gpus = ",".join(str(rank * devices + index) for index in range(devices))
            environment = os.environ | {"JAX_LOCAL_DEVICE_IDS": gpus}
            options = ["--coordinator", coordinator, "--process-id", str(rank)]
            workers.append(subprocess.Popen([*command, *options], env=environment))
        return _wait(workers)
    finally:
        for worker in workers:
            worker.kill()  # JAX takes SIGTERM for a notice of preemption, and carries on.
        for worker in workers:
            worker.wait()
        signal.signal(signal.SIGTERM, previous_handler)


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [worker.poll() for worker in workers]
        for rank, status in enumerate(statuses):
            if status:
                print(f"Process {rank} failed with status {status}, so the others are stopped", file=sys.stderr)
                return 1
        if None not in statuses:
            return 0
        time.sleep(0.1)
