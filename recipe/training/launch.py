"""Detect a launcher's process topology, or start the ranks if there is no launcher."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from recipe.errors import RecipeError
from recipe.runtime.log import suppress_library_logs
from recipe.runtime.slurm import count_tasks_on_node
from recipe.runtime.system_resources import count_cores_per_rank
from recipe.training.signals import SignalExit, install_signal_handler


class ProcessTopology(NamedTuple):
    """The fields are the Trainer's arguments. `devices` counts the ranks of this node."""

    devices: int
    num_nodes: int


def detect_launcher_topology() -> ProcessTopology | None:
    """Return the ranks that a launcher started. srun's variables are copied to torchrun's."""
    env = os.environ
    if "LOCAL_RANK" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
        task_count = count_tasks_on_node()
        env.update(LOCAL_RANK=env["SLURM_LOCALID"], LOCAL_WORLD_SIZE=str(task_count))
        env.update(GROUP_RANK=env.get("SLURM_NODEID", str(int(env["RANK"]) // task_count)))
        env.update(GROUP_WORLD_SIZE=env["SLURM_STEP_NUM_NODES"])
        first_node = SLURMEnvironment.resolve_root_node_address(env["SLURM_STEP_NODELIST"])
        env.setdefault("MASTER_ADDR", first_node)
        env.setdefault("MASTER_PORT", str(15000 + int(env["SLURM_JOB_ID"]) % 10000))
    if "LOCAL_RANK" not in env or "WORLD_SIZE" not in env:
        return None
    devices = int(env.get("LOCAL_WORLD_SIZE", 1))
    node_count = int(env.get("GROUP_WORLD_SIZE", int(env["WORLD_SIZE"]) // devices))
    return ProcessTopology(devices, node_count)


def _exit_on_parent_death() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)


def _run_rank_process(
    function: Callable[[], None], variables: dict[str, str], outcome: Connection
) -> None:
    os.environ.update(variables)
    suppress_library_logs()
    threading.Thread(target=_exit_on_parent_death, daemon=True).start()
    try:
        function()
        outcome.send(None)
    except (RecipeError, OSError) as error:
        outcome.send(RecipeError(str(error)))
    except SignalExit as signal_exit:
        outcome.send(signal_exit)
    except Exception:
        outcome.send(RuntimeError(f"rank {variables['RANK']} failed\n{traceback.format_exc()}"))


def spawn_ranks(function: Callable[[], None], world_size: int) -> None:
    """Run `function` in `world_size` processes, as torchrun would, and raise the first failure."""
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("OMP_NUM_THREADS", str(count_cores_per_rank(world_size)))
    shared = {"WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    ranks: dict[Connection, Any] = {}
    received_signals: list[int] = []

    def forward_signal(signal_number: int) -> None:
        received_signals.append(signal_number)
        for process in ranks.values():
            process.terminate()

    try:
        with install_signal_handler(forward_signal):
            # Ranks inherit this, so Ctrl-C prints no tracebacks while they are still importing.
            interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            for rank in range(world_size):
                reader, writer = context.Pipe(duplex=False)
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                process = context.Process(
                    target=_run_rank_process, args=(function, variables, writer)
                )
                process.start()
                ranks[reader] = process
                writer.close()
            signal.signal(signal.SIGINT, interrupt_handler)
            _wait_for_ranks(ranks, received_signals)
    finally:
        for process in ranks.values():
            process.kill()
            process.join()


def _wait_for_ranks(ranks: dict[Connection, Any], received_signals: list[int]) -> None:
    pending_readers, signal_exit = list(ranks), None
    while pending_readers:
        for reader in wait(pending_readers):
            assert isinstance(reader, Connection)
            pending_readers.remove(reader)
            try:
                outcome = reader.recv()
            except EOFError:
                ranks[reader].join()
                exit_code = ranks[reader].exitcode
                outcome = RecipeError(
                    f"a rank exited with status {exit_code} (-9 can mean out of memory)"
                )
            if isinstance(outcome, SignalExit) and outcome.saved:
                signal_exit = outcome
            elif outcome is not None:
                raise SignalExit(received_signals[0]) if received_signals else outcome
    for process in ranks.values():
        process.join()
    if received_signals:
        raise SignalExit(received_signals[0])
    if signal_exit:
        raise signal_exit
