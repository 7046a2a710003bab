"""Train the digits model with each batch spread over two processes, and compare with one process.

The model and the training step are those of `digits.py`, unchanged. Under `jaxcau.jit`, each
process cuts its own rows into chunks, by the same plan. On several hosts, run this on each with
`--coordinator`, `--processes` and its own `--process-id`.
"""

import argparse
import contextlib
import functools
import json
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import jaxcau
from examples import digits

BATCH_SIZE, MEMORY = 256, "2MB"


class Run(NamedTuple):
    losses: list[float]
    plan: str


def train(steps: int, width: int, memory: str | None = None) -> Run:
    """With the batch spread over the devices of all processes, and `memory` on each device."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    by_example, everywhere = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))

    # Every process starts from the same seeds, and hands over only its own rows of each batch.
    model = digits.build_model(jax.random.key(0), width)
    optimizer = optax.sgd(0.02, momentum=0.9)
    model, opt_state = jax.device_put((model, optimizer.init(jaxcau.split(model)[0])), everywhere)
    data, rng = digits.load_digits()[0], np.random.default_rng(0)
    train_step = jaxcau.jit(
        functools.partial(digits.train_step, optimizer=optimizer), memory=memory
    )
    losses = []
    for step in range(steps):
        rows = rng.choice(len(data.labels), BATCH_SIZE, replace=False)
        own_rows = np.split(rows, jax.process_count())[jax.process_index()]
        own = digits.Digits(data.images[own_rows], data.labels[own_rows])
        batch = jax.make_array_from_process_local_data(by_example, own)
        key = jax.random.key(step)
        model, opt_state, loss = train_step(model, opt_state, batch, key)
        losses.append(float(loss))
    return Run(losses, jaxcau.explain(train_step, model, opt_state, batch, key))


def run_locally(processes: int, steps: int, width: int, memory: str) -> list[Run]:
    """Start that many processes on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.distributed", f"--coordinator={coordinator}"]
    command += [f"--processes={processes}", f"--steps={steps}", f"--width={width}"]
    with contextlib.ExitStack() as files:
        logs = [files.enter_context(tempfile.TemporaryFile()) for _ in range(processes)]
        workers = [
            subprocess.Popen(
                [*command, f"--memory={memory}", f"--process-id={number}"],
                cwd=Path(__file__).parent.parent,
                stdout=log,
            )
            for number, log in enumerate(logs)
        ]
        wait_for_all(workers)
        for log in logs:
            log.seek(0)
        return [Run(*json.loads(log.readlines()[-1])) for log in logs]


def wait_for_all(workers: list[subprocess.Popen[bytes]]) -> None:
    """Stop at the first failure, for which the others would wait for minutes."""
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    if any(codes):
        raise RuntimeError(f"A process failed. The exit codes are {codes}.")


def compare(processes: int, steps: int, width: int, memory: str) -> tuple[Run, list[Run]]:
    """Print and return the run of this process alone with no chunks, and those of several."""
    together, alone = run_locally(processes, steps, width, memory), train(steps, width)
    print(together[0].plan)
    print(f"step  1 process  {processes} processes")
    for step, (one, several) in enumerate(zip(alone.losses, together[0].losses, strict=True)):
        print(f"{step:4}  {one:9.5f}  {several:11.5f}")
    return alone, together


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--process-id", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--memory", default=MEMORY, help="the total on each device")
    options = parser.parse_args()
    if options.coordinator is None:
        compare(options.processes, options.steps, options.width, options.memory)
    else:
        is_local = options.coordinator.startswith("127.")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            # By default the coordinator listens on every interface.
            coordinator_bind_address=options.coordinator if is_local else None,
            cluster_detection_method="deactivate",
        )
        print(json.dumps(train(options.steps, options.width, options.memory)))
