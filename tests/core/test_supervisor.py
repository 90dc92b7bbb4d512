"""The launcher's signals, output and open files. These ranks load no framework."""

import signal
import time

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
    launcher = start(*LAUNCH, script(WAITS_FOR_A_FILE), 129, under=["env", "--default-signal=HUP"])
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
