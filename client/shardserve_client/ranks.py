"""The rank and world size of this process, from its framework or its launcher."""

import os
import sys
import warnings
from typing import Literal, NamedTuple

from .core.arguments import whole_number
from .errors import RequestError

Rank = int | Literal["auto"] | None

# Innermost first: torchrun and mpirun are often started by SLURM, whose variables they inherit.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class World(NamedTuple):
    """A process's place in a distributed job."""

    rank: int
    size: int


def detect() -> World | None:
    """This process's rank and world size, or None outside a distributed job.

    A framework that has joined a job is asked first, but none is imported or initialised for it.
    """
    return torch_world() or _from_jax() or _from_launcher()


def choose_world(rank: Rank, world_size: int) -> World:
    """What the `rank` and `world_size` arguments of a stream mean in this process."""
    size = whole_number("world_size", world_size, 1)
    if rank is None:
        _warn_of_repeats(size)
        return World(0, size)
    if not isinstance(rank, str):
        return World(whole_number(f"With world_size={size}, rank", rank, 0, size - 1), size)
    if rank != "auto":
        raise RequestError(f'rank must be a whole number or "auto", not {rank!r:.80}.')
    world = detect() or World(0, 1)
    if _count("WORLD_SIZE") > 1 and world.size == 1 and "RANK" not in os.environ:
        raise RequestError(
            f'WORLD_SIZE is {_count("WORLD_SIZE")} but RANK is not set, so rank="auto" cannot '
            "tell which process this is. Initialise torch.distributed first, or pass a rank."
        )
    if size not in (1, world.size):
        raise RequestError(
            f'rank="auto" found a world size of {world.size}, not world_size={size}. Leave '
            "world_size out, or pass a rank of your own with it."
        )
    return world


def _warn_of_repeats(world_size: int) -> None:
    cure = 'Pass rank="auto", or rank= and world_size=; or rank=0 to read it all in this process.'
    if (launched := _count("WORLD_SIZE")) > 1:
        raise RequestError(
            f"WORLD_SIZE is {launched} but no rank was given, so every rank would get the same "
            f"data. {cure}"
        )
    if world_size > 1:
        message = (
            f"world_size is {world_size} but no rank was given, so this is rank 0. Pass rank=."
        )
    elif (world := detect()) and world.size > 1:
        message = (
            f"This job has {world.size} processes but no rank was given, so all of them get the "
            f"same data. {cure}"
        )
    else:
        return
    warnings.warn(message, stacklevel=4)


def torch_world() -> World | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return World(distributed.get_rank(), distributed.get_world_size())
    return None


def _from_jax() -> World | None:
    # Asking before `initialize` would start JAX's backend, after which it cannot be called.
    is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    if is_initialized and is_initialized():
        return World(sys.modules["jax"].process_index(), sys.modules["jax"].process_count())
    return None


def _from_launcher() -> World | None:
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank, "").isdecimal() and _count(size):
            # These are one process, though they are told the tasks of the whole job.
            is_script = size == "SLURM_NTASKS" and os.environ.get("ENVIRONMENT") == "BATCH"
            is_alone = is_script or (rank == "SLURM_PROCID" and _is_slurm_shell())
            return None if is_alone and not _count(rank) else World(_count(rank), _count(size))
    return None


def _is_slurm_shell() -> bool:
    """The tasks of an `srun` in an `salloc` shell inherit its variables, but not its terminal."""
    is_shell = os.environ.get("SLURM_JOB_NAME") == "bash" or any(map(os.isatty, range(3)))
    return is_shell and "SLURM_PTY_PORT" in os.environ


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
