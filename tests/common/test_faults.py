"""Ranks that raise, are killed, stall, dawdle or disagree."""

import os
import random
import re
import signal
import textwrap
import time
from pathlib import Path

import pytest

from polymp.checkpoint import folders

LAUNCH = ("-m", "polymp", "launch", "--nproc", "2")
each_transport = pytest.mark.parametrize(
    "transport", ["shared", pytest.param("native", marks=pytest.mark.slow)]
)


def when_rank_one(acts, timeout=60):
    return f"""
        import os, signal, sys, time
        import polymp
        mesh = polymp.init(timeout={timeout})
        mesh.world_group.barrier()
        def my_own_function():
            {acts}
        if mesh.rank == 1:
            my_own_function()
        mesh.world_group.barrier()
    """


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@each_transport
@pytest.mark.parametrize(
    ("fault", "first", "last"),
    [
        ("raise KeyError('my own fault')", "KeyError: 'my own fault'", "exited with code 1"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed", "was killed by SIGKILL"),
        pytest.param(
            "time.sleep(600)",
            "in my_own_function",
            "stalled",
            marks=pytest.mark.slow_on("torch", "oneflow"),
        ),
        pytest.param("sys.exit(3)", "rank 1", "exited with code 3", marks=pytest.mark.slow),
        pytest.param(
            "os.kill(os.getpid(), signal.SIGSTOP)", "not answer", "stalled", marks=pytest.mark.slow
        ),
    ],
)
def test_the_rank_at_fault_comes_first(run_fresh, script, transport, fault, first, last):
    source = when_rank_one(fault, timeout=6 if last == "stalled" else 60)
    errors = run_fresh(*LAUNCH, script(source), code=1, POLYMP_TRANSPORT=transport).stderr
    assert first in errors.partition("CollectiveError")[0]
    assert errors.endswith(f"polymp: rank 1 {last}, so the run has ended.\n")


@pytest.mark.once
def test_waiting_code_is_known_by_its_declaration_wherever_it_lies(run_fresh, tmp_path):
    """Rank 1 gives up, rank 2 still waits, and rank 0 hangs in a function of the same name."""
    source = """
        import os, pathlib, time
        from polymp.distributed import stalls
        stalls.listen()
        rank, folder = int(os.environ["RANK"]), pathlib.Path(__file__).parent

        def stay():
            (folder / f"{rank}.ready").touch()
            time.sleep(600)

        @stalls.waits_for_ranks
        class Queue:
            def start(self):
                def wait():
                    if rank == 2:
                        stay()
                    while len(list(folder.glob("*.ready"))) < 2:
                        time.sleep(0.1)
                    stalls.report_waiting()
                    os._exit(1)
                return wait

        if rank == 0:
            exec("def wait(): stay()\\nwait()")
        Queue().start()()
    """
    path = tmp_path / "étape.py"  # faulthandler escapes the accent
    path.write_text(textwrap.dedent(source))
    errors = run_fresh(*LAUNCH[:-1], 3, path, code=1).stderr
    assert re.findall(r"rank (\d) has stalled", errors) == ["0"]
    assert 'File "<string>", line 1 in wait' in errors
    assert "waits in" not in errors


@pytest.mark.slow
def test_a_rank_that_takes_a_minute_is_no_fault(start, script):
    source = script(when_rank_one("time.sleep(61)", timeout=None))
    for process in [start(*LAUNCH, source, POLYMP_TRANSPORT=each) for each in ("shared", "native")]:
        assert process.communicate(timeout=180) == ("", "")
        assert process.returncode == 0


@pytest.mark.once
def test_a_killed_launcher_leaves_no_process_and_no_memory(start, script):
    source = """
        import os, subprocess, time
        import polymp
        bucket = polymp.init().world_group.allocate([2**20])
        os.write(1, f"{os.getpid()} {subprocess.Popen(['sleep', '120']).pid}\\n".encode())
        time.sleep(120)
    """
    before, launcher = set(os.listdir("/dev/shm")), start(*LAUNCH, script(source))
    pids = [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()]
    shared = re.findall(
        r"(\S+) \S+ \S+ \S+ +/memfd:polymp", Path(f"/proc/{pids[0]}/maps").read_text()
    )
    assert sorted(shared) == ["r--s", "r--s", "rw-s", "rw-s"]
    launcher.kill()
    launcher.communicate(timeout=10)  # the ranks and their children hold its pipes open too
    time.sleep(0.5)
    assert not any(map(is_running, pids))
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize(
    "step",
    [
        pytest.param("trainer.step(x)", marks=pytest.mark.once),
        pytest.param(
            "model(x).sum().backward(); buffer.finish(); buffer.zero()", marks=pytest.mark.slow
        ),
    ],
)
def test_ranks_with_three_and_two_batches_say_why_they_fail(run, script, step):
    source = f"""
        import polymp
        mesh = polymp.init(timeout=8)
        model, x = polymp.nn.Linear(2, 1), polymp.ops.ones([2, 2])
        if {step.startswith("trainer")}:
            trainer = polymp.Trainer(model, lambda model, x: model(x).mean(), engine="eager")
        else:
            buffer = polymp.FusedAllReduceBuffer(model.parameters())
        for _ in range(3 - mesh.rank):
            {step}
    """
    assert "same number of batches" in run(*LAUNCH, script(source), code=1).stderr


@pytest.mark.once
def test_a_bucket_that_shared_memory_cannot_hold_is_still_summed(run, script):
    source = """
        import resource, polymp
        group = polymp.init().world_group
        if group.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, 2**24))
        (bucket,) = group.allocate([2**23])
        bucket += 1 + group.rank
        group.start_sum_(bucket)()
        assert (polymp.to_numpy(bucket) == 3).all()
    """
    assert "did not get 32 MiB of shared memory" in run(*LAUNCH, script(source)).stderr


@pytest.mark.slow
def test_without_shared_memory_the_framework_carries_everything(run, script):
    source = """
        import resource, polymp
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        group = polymp.init().world_group
        assert group.transport == "native"
        assert polymp.to_numpy(group.all_reduce(polymp.tensor([1.0]))) == 2
    """
    assert "File too large" in run(*LAUNCH, script(source)).stderr


@pytest.mark.slow
@pytest.mark.once
def test_ranks_with_different_versions_are_told_so(run, script):
    source = """
        import os, polymp
        polymp._version.__version__ = "1." + os.environ["RANK"]
        polymp.init()
    """
    assert "version is '1.0' and '1.1'" in run(*LAUNCH, script(source), code=1).stderr


@pytest.mark.slow
def test_memory_does_not_grow_over_2000_steps(run, script):
    source = """
        import pathlib, numpy as np, polymp
        from polymp import models
        model = models.Llama(models.LlamaConfig(64, 32, 64, 1, 2))
        trainer = polymp.Trainer(model, models.next_token_loss, precision="fp16", zero=1)
        resident = []
        for step in range(2300):
            rows = np.random.default_rng(step).integers(0, 64, (2, 17))
            trainer.step({"tokens": rows[:, :-1], "targets": rows[:, 1:]})
            resident.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]) / 256)
        print(f"{resident[-1] - resident[299]} ")
    """
    growth = list(map(float, run(*LAUNCH, script(source)).stdout.split()))
    print(f"growth in MiB: {growth}")
    assert len(growth) == 2
    assert max(growth) < 4


@pytest.mark.slow
@pytest.mark.once
def test_twenty_kills_lose_no_finished_checkpoint(start, run, tmp_path):
    train = "-m", "polymp", "train", "--nproc", 2, "--engine", "eager", "--out", tmp_path
    run(*train, "--steps", 1, "--seq-len", 8, "--batch", 2)
    moments, finished = random.Random(0), 1
    for _ in range(20):
        launcher = start(*train, "--resume", tmp_path, "--steps", 9999, "--save-every", 1)
        resumed = next(line for line in launcher.stderr if line.startswith("Resumed"))
        assert int(re.search(r"step (\d+)", resumed)[1]) >= finished
        first = next(line for line in launcher.stderr if line.startswith("Saved"))
        time.sleep(moments.uniform(0, 0.4))
        ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()[1:]
        os.kill(moments.choice([launcher.pid, *map(int, ranks)]), signal.SIGKILL)
        saved = re.findall(r"Saved step (\d+)", first + launcher.stderr.read())
        finished = max([finished, *map(int, saved)])
    assert finished > 20
    for step, checkpoint in folders.checkpoints(tmp_path).items():
        run("-m", "polymp", "convert", checkpoint, tmp_path / f"{step}.safetensors")
