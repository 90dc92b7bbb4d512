"""The launcher's signals, output and files, and how ranks end. These ranks load no framework."""

import re
import signal
import time

import pytest

LAUNCH = ("-m", "polymp", "launch", "--nproc", "2")
WAITS_FOR_A_FILE = """
    import os, pathlib, signal, sys, time
    folder, rank = pathlib.Path(__file__).parent, os.environ["RANK"]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: os.write(1, b"hung up\\n"))
    os.write(1, b"ready\\n")
    deadline = time.monotonic() + 60
    while not (folder / "go").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    (folder / f"{rank}.saved").touch()
    sys.exit(int(sys.argv[1]))
"""


def two_lines(launcher):
    return [launcher.stdout.readline() for _ in range(2)]


def test_a_closed_terminal_leaves_the_ranks_time_to_save(start, script, tmp_path):
    launcher = start(*LAUNCH, script(WAITS_FOR_A_FILE), 129)
    assert two_lines(launcher) == ["ready\n"] * 2
    launcher.send_signal(signal.SIGHUP)
    assert two_lines(launcher) == ["hung up\n"] * 2
    launcher.send_signal(signal.SIGHUP)
    time.sleep(0.3)
    (tmp_path / "go").touch()
    assert launcher.communicate(timeout=60) == ("", "")
    assert launcher.returncode == 129
    assert len(list(tmp_path.glob("*.saved"))) == 2


def test_under_nohup_nobody_hears_a_hangup(start, script, tmp_path):
    launcher = start(*LAUNCH, script(WAITS_FOR_A_FILE), 0, under=["nohup"])
    assert two_lines(launcher) == ["ready\n"] * 2
    launcher.send_signal(signal.SIGHUP)
    time.sleep(0.3)
    (tmp_path / "go").touch()
    assert launcher.communicate(timeout=60)[0] == ""
    assert launcher.returncode == 0


def test_a_closed_pipe_does_not_change_the_exit_code(start, script, tmp_path):
    launcher = start(*LAUNCH, script(WAITS_FOR_A_FILE), 2)
    launcher.stderr.close()
    (tmp_path / "go").touch()
    assert launcher.wait(timeout=60) == 2


def test_every_rank_inherits_every_shared_file(run, script):
    source = """
        import os, sys, tempfile
        from polymp.launch import supervisor
        files = [tempfile.TemporaryFile(buffering=0) for _ in range(2)]
        for file, text in zip(files, [b"a", b"b"]):
            file.write(text)
        numbers = [file.fileno() for file in files]
        code = f"import os; os.write(1, b''.join(os.pread(n, 1, 0) for n in {numbers}))"
        sys.exit(supervisor.launch([sys.executable, "-c", code], 2, shared_fds=numbers))
    """
    assert run(script(source)).stdout == "abab"


def test_a_rank_that_waits_for_queued_work_is_not_taken_for_the_stalled_one(start, script):
    """As under NCCL, a call returns at once. Rank 1 gives up, 2 is still waiting, and 0 stalls."""
    source = """
        import os, pathlib, time
        from polymp.distributed import stalls
        from polymp.distributed.watchdog import Watchdog
        stalls.listen()
        rank, folder = int(os.environ["RANK"]), pathlib.Path(__file__).parent
        (folder / f"{rank}.ready").touch()
        while len(list(folder.glob("*.ready"))) < 3:
            time.sleep(0.05)
        watchdog = Watchdog()
        watchdog.start(rank, 600 if rank == 2 else 1)
        with watchdog.timing("broadcast", mark=lambda: lambda: True):
            pass
        if rank:
            with watchdog.timing("all_reduce", mark=lambda: lambda: False):
                pass
        time.sleep(600)
    """
    errors = start(*LAUNCH[:-1], 3, script(source)).communicate(timeout=60)[1]
    assert re.findall(r"rank (\d) has stalled", errors) == ["0"]
    assert re.findall(r"CollectiveError: (.*?)\.", errors) == ["Rank 1 waited 1 s in all_reduce"]
    assert errors.endswith("polymp: rank 0 stalled, so the run has ended.\n")


@pytest.mark.parametrize(("ending", "code"), [("raise KeyError('mine')", 1), ("pass", 0)])
def test_only_a_failed_rank_is_cut_short_in_its_clean_up(start, script, ending, code):
    source = f"""
        import atexit, time
        from polymp.distributed import exits
        atexit.register(print, "cleaned up")
        atexit.register(time.sleep, {600 if code else 1.2})
        exits.limit_clean_up_after_failure(1)
        print("written")
        {ending}
    """
    process = start(script(source))
    output, errors = process.communicate(timeout=60)
    assert process.returncode == code
    assert output == ("written\n" if code else "written\ncleaned up\n")
    assert errors.splitlines()[-1:] == ["KeyError: 'mine'"] * code
