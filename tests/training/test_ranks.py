"""`rank="auto"` under each launcher, and the warnings when no rank is given."""

import pytest

import shardserve_client as ss
from support import ids, numbered

pytestmark = pytest.mark.filterwarnings("error", "default::ResourceWarning")

LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MVAPICH": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    "a container under srun": ("SLURM_PROCID", "SLURM_NTASKS"),
}


@pytest.fixture
def ds(dataset_of):
    return dataset_of(numbered(101))


@pytest.fixture
def launch(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_record_once_an_epoch(ds, launch, launcher):
    rank, size = LAUNCHERS[launcher]
    orders = []
    for epoch in range(3):
        options = {"batch_size": 8, "shuffle": True, "epoch": epoch}
        order = []
        for number in range(2):
            launch(**{rank: number, size: 2})
            order += (mine := ids(ds, rank="auto", **options))
            assert mine == ids(ds, rank=number, world_size=2, **options)
        assert sorted(order) == list(range(101))
        orders.append(tuple(order))
    assert len(set(orders)) == 3


@pytest.mark.parametrize("inner", ["torchrun", "Open MPI"])
def test_a_launcher_inside_slurm_decides(ds, launch, inner):
    rank, size = LAUNCHERS[inner]
    launch(SLURM_PROCID=0, SLURM_NTASKS=2, SLURM_STEP_NUM_TASKS=2, **{rank: 3, size: 4})
    assert ids(ds, rank="auto") == ids(ds, rank=3, world_size=4)


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_NUM_TASKS": 1}], ids=["sbatch", "srun -n 1"])
def test_one_process_of_a_larger_allocation_reads_everything(ds, launch, step):
    launch(ENVIRONMENT="BATCH", SLURM_PROCID=0, SLURM_NTASKS=8, **step)
    assert ids(ds, rank="auto") == ids(ds) == list(range(101))


@pytest.mark.parametrize(
    ("job", "terminal", "is_shell"),
    [("bash", False, True), ("interactive", True, True), ("interactive", False, False)],
    ids=["srun --pty bash", "salloc", "srun in salloc"],
)
def test_an_interactive_shell_is_one_process(ds, launch, monkeypatch, job, terminal, is_shell):
    launch(SLURM_PROCID=0, SLURM_NTASKS=4, SLURM_STEP_NUM_TASKS=4)
    launch(SLURM_JOB_NAME=job, SLURM_PTY_PORT=1)
    monkeypatch.setattr("os.isatty", lambda descriptor: terminal)
    assert ids(ds, rank="auto") == ids(ds, rank=0, world_size=1 if is_shell else 4)


def test_auto_never_guesses(ds, launch):
    assert ids(ds, rank="auto") == list(range(101))
    with pytest.raises(ss.RequestError, match="found a world size of 1, not world_size=8"):
        ds.batches(4, rank="auto", world_size=8)
    with pytest.raises(ss.RequestError, match='whole number or "auto"'):
        ds.batches(4, rank="1")
    launch(WORLD_SIZE=2)
    with pytest.raises(ss.RequestError, match="RANK is not set"):
        ds.batches(4, rank="auto")


def test_a_world_size_without_a_rank_warns(ds):
    with pytest.warns(UserWarning, match="world_size is 8 but no rank") as caught:
        ds.batches(4, world_size=8)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("launcher", [name for name in LAUNCHERS if name != "torchrun"])
def test_a_job_without_a_rank_warns(ds, launch, launcher):
    launch(**dict(zip(LAUNCHERS[launcher], (1, 2), strict=True)))
    with pytest.warns(UserWarning, match='has 2 processes but no rank.*rank="auto"'):
        assert ids(ds) == list(range(101))
    assert ids(ds, rank=0) == list(range(101))
