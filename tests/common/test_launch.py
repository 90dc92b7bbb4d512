"""Starting and supervising ranks."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from polymp import registry
from polymp.distributed.environment import free_port, usable_cores

LAUNCH = ("-m", "polymp", "launch", "--nproc", "2")
EXAMPLES = Path(__file__).parents[2] / "examples"
TRAINS = """
    import json, pathlib, sys
    import numpy as np
    import polymp
    mesh = polymp.init(timeout=60)
    model = polymp.nn.Linear(1, 1, bias=False)
    trainer = polymp.Trainer(model, lambda m, x: m(x).mean(), optimizer=polymp.SGD(1.0), zero=1)
    before = polymp.to_numpy(model.weight).item()
    trainer.step(np.float32([[mesh.rank]]))
    change = round(before - polymp.to_numpy(model.weight).item(), 4)
    neighbours = polymp.init(tp=2).tp_group
    pathlib.Path(sys.argv[1]).mkdir(exist_ok=True)
    outcome = json.dumps([mesh.world_group.transport, neighbours.transport, change])
    pathlib.Path(sys.argv[1], f"{mesh.rank}.json").write_text(outcome)
"""


def outcomes(folder):
    """By rank: the transport of all ranks and of two neighbours, and the mean gradient."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


class Listening:
    """The addresses on which a run listens, if it is given `environment`."""

    def __init__(self, library, log):
        self.environment, self._log = {"LD_PRELOAD": str(library), "LISTENING_LOG": str(log)}, log
        log.touch()

    def addresses(self):
        return {each.removeprefix("::ffff:") for each in self._log.read_text().split()}


@pytest.fixture(scope="module")
def watcher(tmp_path_factory):
    library = tmp_path_factory.mktemp("watcher") / "watch_listening.so"
    source = Path(__file__).with_name("watch_listening.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture
def listening(watcher, tmp_path):
    return Listening(watcher, tmp_path / "listening")


def test_a_lone_process_listens_on_loopback_at_most(run, listening):
    run("-c", "import polymp; polymp.init()", **listening.environment)
    assert listening.addresses() <= {"127.0.0.1"}


JOINS_BY_ITSELF = {
    "torch": "import torch.distributed as d; d.init_process_group('gloo'); d.barrier()",
    "paddle": "import paddle.distributed as d; d.init_parallel_env(); d.barrier()",
    "oneflow": "import oneflow; oneflow.comm.barrier()",
}


@pytest.mark.parametrize("accepted", ["0", "1"])
def test_a_script_that_joins_by_itself_is_confined_unless_told(run, script, listening, accepted):
    path = script(JOINS_BY_ITSELF[registry.selected().name])
    settings = {"POLYMP_OPEN_PORTS": accepted, "PADDLE_DISTRI_BACKEND": "gloo"}
    run(*LAUNCH, path, **settings, **listening.environment)
    assert bool(listening.addresses() - {"127.0.0.1"}) == (accepted == "1")
    assert listening.addresses()


@pytest.mark.once
def test_a_launched_script_runs_as_it_would_alone(run_fresh, script, tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'found'")
    source = """
        import multiprocessing, pickle, sys, neighbour
        class Own: pass
        def work(): return neighbour.NAME
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work), pickle.loads(pickle.dumps(Own)) is Own, __file__, sys.argv)
    """
    path = script(source)
    assert run_fresh(*LAUNCH[:3], path, "-x").stdout == run_fresh(path, "-x").stdout != ""


@pytest.mark.once
def test_ranks_get_their_place_their_threads_and_the_arguments(run, script, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = """
        import os, sys
        rank, threads = os.environ["RANK"], os.environ["OMP_NUM_THREADS"]
        os.write(1, f"{rank} {threads} {sys.argv[1:]}\\n".encode())
    """
    done = run(*LAUNCH, script(source), "--nproc", "a b", "--help")
    threads = max(usable_cores() // 2, 1)
    expected = [f"{rank} {threads} ['--nproc', 'a b', '--help']" for rank in range(2)]
    assert sorted(done.stdout.splitlines()) == expected


def test_the_same_script_runs_under_the_frameworks_own_launcher(run, script, tmp_path):
    port = free_port()
    launcher = {
        "torch": ["torch.distributed.run", "--nproc-per-node", 2, "--master-port", port],
        "paddle": ["paddle.distributed.launch", "--nproc_per_node", 2, "--log_dir", tmp_path],
        "oneflow": ["oneflow.distributed.launch", "--nproc_per_node", 2, "--master_port", port],
    }[registry.selected().name]
    run("-m", *launcher, script(TRAINS), tmp_path)
    assert outcomes(tmp_path) == [["shared", "shared", 0.5]] * 2


def as_srun_task(rank, nodes=1):
    return {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": str(nodes),
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank if nodes == 1 else 0),
        "SLURM_GTIDS": "0,1" if nodes == 1 else str(rank),
    }


def test_two_tasks_of_srun_make_one_run(start, script, listening):
    source = """
        import polymp
        group = polymp.init(timeout=60).world_group
        print(polymp.to_numpy(group.all_reduce(polymp.tensor([1]))))
    """
    path = script(source)
    for task in [start(path, **as_srun_task(rank), **listening.environment) for rank in range(2)]:
        output, errors = task.communicate(timeout=120)
        assert (task.returncode, output.splitlines()[-1:]) == (0, ["[2]"]), errors
    assert listening.addresses() == {"127.0.0.1"}


@pytest.mark.slow
@pytest.mark.once
def test_tasks_that_cannot_meet_are_refused(start):
    task = start("-c", "import polymp; polymp.init()", **as_srun_task(1, nodes=2))
    errors = task.communicate(timeout=120)[1]
    assert "SetupError: srun has started 2 tasks, but MASTER_ADDR is not set" in errors


@pytest.mark.slow_on("torch", "oneflow")
def test_two_runs_at_once_do_not_collide_and_stay_on_loopback(start, script, tmp_path, listening):
    folders = [tmp_path / "a", tmp_path / "b"]
    for process in [
        start(*LAUNCH, script(TRAINS), each, **listening.environment) for each in folders
    ]:
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
    assert [outcomes(each) for each in folders] == [[["shared", "shared", 0.5]] * 2] * 2
    assert listening.addresses() == {"127.0.0.1"}


@pytest.fixture
def hosts():
    """Two network namespaces on one cable. Making them takes root, or CAP_NET_ADMIN."""
    names = [f"polymp{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.call(["ip", "netns", "add", names[0]]):
        pytest.skip("This user cannot make network namespaces.")
    commands = [f"netns add {names[1]}", "link add name va netns {} type veth peer vb netns {}"]
    for number, (name, device) in enumerate(zip(names, ["va", "vb"], strict=True), 1):
        settings = f"addr add 10.77.0.{number}/24 dev {device}", f"link set dev {device} up"
        commands += [f"-n {name} {each}" for each in (*settings, "link set lo up")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.format(*names).split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.call(["ip", "netns", "delete", name])


@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_hosts_share_no_memory_and_listen_on_their_cable(
    start, script, hosts, watcher, tmp_path, nproc
):
    command = *LAUNCH[:-1], nproc, "--nnodes", 2, "--master-addr", "10.77.0.1"
    seen = [Listening(watcher, tmp_path / f"listening {rank}") for rank in range(2)]
    nodes = [
        start(
            *command, "--node-rank", n, script(TRAINS), tmp_path, under=host, **seen[n].environment
        )
        for n, host in enumerate(hosts)
    ]
    for node in nodes:
        _, errors = node.communicate(timeout=180)
        assert node.returncode == 0, errors
    within = "shared" if nproc == 2 else "native"
    assert outcomes(tmp_path) == [["native", within, nproc - 0.5]] * 2 * nproc
    assert [each.addresses() for each in seen] == [{"10.77.0.1"}, {"10.77.0.2"}]


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_examples_learn(run, example):
    losses = [float(line.split()[-1]) for line in run(*LAUNCH, example).stdout.splitlines()]
    assert losses[-1] < losses[0] / 5


@pytest.mark.slow_on("oneflow")
def test_the_manuals_python_runs_and_prints_what_it_shows(run, tmp_path):
    done = run(*LAUNCH, Path(__file__).with_name("manual.py"), EXAMPLES.parent, tmp_path)
    assert done.stdout.count("ran") >= 2 * 6
    assert done.stdout.count("printed") >= 2
