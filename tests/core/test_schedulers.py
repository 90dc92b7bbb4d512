"""Which run a process belongs to, by the variables that its launcher has set."""

import os
import pty
import socket

import pytest

from polymp import SetupError
from polymp.distributed import environment
from polymp_paddle import launchers

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0"
STEP = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1"
SRUN = f"{SBATCH} {STEP} SLURM_PROCID=3 SLURM_LOCALID=3 SLURM_GTIDS=0,1,2,3"
SRUN_ON_TWO_NODES = f"{SRUN} SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1 SLURM_GTIDS=2,3"
OPEN_MPI = "{0}RANK=1 {0}SIZE=2 {0}LOCAL_RANK=1 {0}LOCAL_SIZE=2".format("OMPI_COMM_WORLD_")
HYDRA = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"


def parsed(variables):
    return dict(word.split("=") for word in variables.split())


@pytest.fixture
def under(monkeypatch):
    """Replaces the whole environment, and lets polymp fill in what it can."""

    def under(variables):
        monkeypatch.setattr(os, "environ", parsed(variables))
        environment.adopt_task()
        return os.environ

    return under


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (SRUN, "3434"),
        (SRUN_ON_TWO_NODES, "3412"),
        (f"{SRUN} WORLD_SIZE=4", "3434"),
        pytest.param(f"{SRUN} RANK=-1 WORLD_SIZE=1 LOCAL_RANK=0", "3434", id="OneFlow's leftovers"),
        (OPEN_MPI, "1212"),
        (OPEN_MPI.replace("OMPI", "MV2"), "1212"),
        (HYDRA, "1212"),
        (f"{SRUN} {OPEN_MPI}", "1212"),
    ],
)
def test_a_task_becomes_a_rank(under, variables, place):
    found = under(variables)
    assert [found[name] for name in PLACE] == list(place)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(SBATCH, id="the script of sbatch"),
        pytest.param("SLURM_JOB_ID=7 SLURM_NTASKS=4", id="the shell of salloc"),
        pytest.param(f"{SBATCH} {STEP}", id="sbatch from inside a step"),
        pytest.param(f"{SBATCH} {STEP} SLURM_STEP_NUM_TASKS=1", id="a step of one task"),
        pytest.param(f"{SRUN} {OPEN_MPI} OMPI_COMM_WORLD_SIZE=1", id="one MPI task"),
        pytest.param(f"{SRUN} RANK=0 WORLD_SIZE=4", id="a launcher in the task"),
        pytest.param(f"{SRUN} PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=4", id="Paddle's launcher"),
        f"{SRUN} WORLD_SIZE=1",
        f"{SRUN} POLYMP_ALONE=1",
    ],
)
def test_other_processes_are_left_as_they_are(under, variables):
    assert under(variables) == parsed(variables)


def test_the_tasks_of_one_node_agree_on_a_port_that_the_next_step_does_not_take(under):
    first, second, next_step = (
        under(f"{SRUN} {more}") for more in ("", "SLURM_PROCID=2", "SLURM_STEP_ID=1")
    )
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != next_step["MASTER_PORT"]
    assert first["MASTER_ADDR"] == "127.0.0.1"
    assert under(f"{SRUN} MASTER_PORT=1234")["MASTER_PORT"] == "1234"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN_ON_TWO_NODES, "srun has started 4 tasks, but MASTER_ADDR is not set"),
        (HYDRA, "mpirun has started 2 tasks, but MASTER_PORT is not set"),
    ],
)
def test_an_unknown_meeting_point_is_refused(under, variables, message):
    under(variables)
    with pytest.raises(SetupError, match=f"{message}.*POLYMP_ALONE=1"):
        [environment.required(name) for name in ("MASTER_ADDR", "MASTER_PORT")]


def test_a_port_that_is_taken_is_refused(under):
    job = f"{SRUN} SLURM_JOB_ID={os.getpid()}"
    port = int(under(job)["MASTER_PORT"])
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(SetupError, match=f"cannot open port {port}.*Set MASTER_PORT"),
    ):
        under(f"{job} SLURM_PROCID=0")


@pytest.mark.parametrize(("is_typed", "size"), [(True, "1"), (False, "4")])
def test_a_command_in_the_shell_of_srun_runs_alone(start, is_typed, size):
    """Both inherit SLURM_PTY_PORT, but the task of a further srun has no terminal."""
    source = """if True:
        import os, sys
        os.setsid()
        os.open(sys.argv[1], os.O_RDWR)
        from polymp.distributed import environment
        environment.adopt_task()
        print(environment.world_size())
    """
    ends = pty.openpty()
    terminal = os.ttyname(ends[1]) if is_typed else os.devnull
    process = start("-c", source, terminal, **parsed(f"{SRUN} SLURM_PTY_PORT=9 SLURM_TASK_PID=1"))
    output = process.communicate(timeout=60)
    for end in ends:
        os.close(end)
    assert output == (f"{size}\n", "")


@pytest.mark.parametrize(
    ("variables", "card"),
    [
        ("", None),
        ("FLAGS_selected_gpus=3 PADDLE_LOCAL_RANK=1 PADDLE_LOCAL_SIZE=2", 3),
        ("FLAGS_selected_gpus=2,3 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", 3),
        ("FLAGS_selected_gpus=2", 2),
        ("FLAGS_selected_gpus=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", None),
    ],
)
def test_paddles_flag_selects_a_card(under, variables, card):
    under(variables)
    assert launchers.selected_card() == card


def test_a_wrong_card_in_paddles_flag_is_refused(under):
    under("FLAGS_selected_gpus=0,gpu1")
    with pytest.raises(SetupError, match="FLAGS_selected_gpus is 'gpu1'"):
        launchers.selected_card()


def test_windows_is_told_what_is_supported(run_fresh):
    source = "import signal, sys; sys.platform = 'win32'; del signal.SIGURG; import polymp"
    last = run_fresh("-c", source, code=1).stderr.splitlines()[-1]
    assert last.startswith("ImportError: polymp supports Linux")
