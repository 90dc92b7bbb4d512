"""Starting and supervising ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = ("-m", "polymp", "launch", "--nproc", "2")
EXAMPLES = Path(__file__).parents[2] / "examples"
WAITING = """
    import os, pathlib, sys, time
    import polymp
    mesh = polymp.init()
    mesh.world_group.barrier()
    os.write(1, f"{mesh.rank} {os.getpid()}\\n".encode())
    time.sleep(120)
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ranks_get_their_place_their_threads_and_the_arguments(run, script, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = """
        import os, sys
        rank, threads = os.environ["RANK"], os.environ["OMP_NUM_THREADS"]
        os.write(1, f"{rank} {threads} {sys.argv[1:]}\\n".encode())
    """
    done = run(*LAUNCH, script(source), "--nproc", "a b", "--help")
    threads = max(len(os.sched_getaffinity(0)) // 2, 1)
    expected = [f"{rank} {threads} ['--nproc', 'a b', '--help']" for rank in range(2)]
    assert sorted(done.stdout.splitlines()) == expected


@pytest.mark.parametrize("failure", ["raise KeyError('my own fault')", "sys.exit(3)"])
def test_a_rank_that_fails_ends_the_run(run, script, failure):
    source = f"""
        import sys
        import polymp
        mesh = polymp.init()
        if mesh.rank == 1:
            {failure}
        mesh.world_group.barrier()
    """
    done = run(*LAUNCH, script(source), code=1)
    assert "polymp: rank 1 exited" in done.stderr
    assert ("KeyError: 'my own fault'" in done.stderr) == failure.startswith("raise")


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_kill_leaves_no_process(script, victim):
    command = [sys.executable, *LAUNCH, script(WAITING)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as launcher:
        try:
            pids = dict(map(int, launcher.stdout.readline().split()) for _ in range(2))
            os.kill(pids[1] if victim == "rank" else launcher.pid, signal.SIGKILL)
            _, errors = launcher.communicate(timeout=10)  # the ranks hold its pipes open too
        finally:
            launcher.kill()
    assert launcher.returncode != 0
    assert ("rank 1 was killed by SIGKILL" in errors) == (victim == "rank")
    time.sleep(0.5)
    assert not any(map(is_running, pids.values()))


@pytest.mark.parametrize(
    "step", ["trainer.step(x)", "model(x).sum().backward(); buffer.finish(); buffer.zero()"]
)
def test_ranks_with_three_and_two_batches_say_why_they_fail(run, script, step):
    source = f"""
        import polymp
        mesh = polymp.init(timeout=8)
        model, x = polymp.nn.Linear(2, 1), polymp.ops.ones([2, 2])
        if {step.startswith("trainer")}:
            trainer = polymp.Trainer(model, lambda model, x: model(x).mean())
        else:
            buffer = polymp.FusedAllReduceBuffer(model.parameters())
        for _ in range(3 - mesh.rank):
            {step}
    """
    assert "same number of batches" in run(*LAUNCH, script(source), code=1).stderr


def test_the_readme_example_runs(run, script):
    source = (EXAMPLES.parent / "README.md").read_text().split("```python")[1].split("```")[0]
    source = source.replace("print(result.loss)", "assert result.loss < 1.5")
    assert "assert" in source
    run(*LAUNCH, script(source))


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_examples_learn(run, example):
    losses = [float(line.split()[-1]) for line in run(*LAUNCH, example).stdout.splitlines()]
    assert losses[-1] < losses[0] / 5
