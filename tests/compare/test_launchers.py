"""One framework's ranks under another's launcher."""

import os
import subprocess

from polymp.distributed.environment import free_port


def test_paddle_runs_under_torchrun(script):
    source = """
        import os, polymp
        group = polymp.init(timeout=60).world_group
        total = polymp.to_numpy(group.all_reduce(polymp.tensor([1])))
        os.write(1, f"{polymp.backend().name} {total}\\n".encode())
    """
    torch, paddle = (os.environ[f"POLYMP_PYTHON_{name}"] for name in ("TORCH", "PADDLE"))
    torchrun = torch, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"
    command = [*torchrun, f"--master-port={free_port()}", paddle, script(source)]
    done = subprocess.run(
        command,
        env={**os.environ, "POLYMP_BACKEND": "paddle"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout.splitlines()) == (0, ["paddle [2]"] * 2), done.stderr
