"""What OneFlow lacks on a card, as far as a CPU can show it, and joining at import."""

import os

import numpy as np
import oneflow as flow
import pytest
from oneflow import sysconfig

import polymp
from polymp import ops
from polymp.distributed.environment import free_port
from polymp.numerics.policy import Policy
from polymp_oneflow.cards import missing_kernels


@pytest.mark.parametrize(
    ("operator", "expected", "gradient"),
    [
        (lambda x: ops.embedding(polymp.tensor([1, 1]), x), [3, 4, 3, 4], [0, 0, 2, 2]),
        (lambda x: ops.max_pool2d(x.reshape(1, 1, 2, 2), 2), [4], [0, 0, 0, 1]),
        (lambda x: ops.avg_pool2d(x.reshape(1, 1, 2, 2), 2), [2.5], [0.25] * 4),
        (lambda x: ops.adaptive_avg_pool2d(x.reshape(1, 1, 2, 2), 1), [2.5], [0.25] * 4),
    ],
)
def test_operators_without_a_bf16_kernel_take_bf16(operator, expected, gradient):
    x = flow.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    result = operator(x.to(flow.bfloat16))
    assert result.dtype == flow.bfloat16
    result.float().sum().backward()
    np.testing.assert_array_equal(result.float().numpy().ravel(), expected)
    np.testing.assert_array_equal(x.grad.numpy().ravel(), gradient)


def test_on_a_card_bf16_needs_no_bf16_kernel_unless_asked():
    assert Policy.resolve("bf16", None, "cuda:0").emulated
    assert not Policy.resolve("bf16", False, "cuda:0").emulated


def test_the_installed_wheel_has_no_kernels_for_an_h100():
    build = flow.__version__, sysconfig.get_cuda_version()
    assert missing_kernels(*build, (8, 6)) is None
    assert "this card has 9.0" in missing_kernels(*build, (9, 0))


def test_a_task_that_imports_oneflow_too_early_is_refused(start):
    numbers = {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    place = {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()}
    task = start("-c", "import oneflow, polymp; polymp.init()", **place)
    errors = task.communicate(timeout=120)[1]
    assert "SetupError: mpirun has started 2 tasks, but OneFlow was imported before" in errors


def test_ranks_whose_servers_are_open_already_are_refused(run, script):
    launcher = "oneflow.distributed.launch", "--nproc_per_node", 2, "--master_port", free_port()
    done = run("-m", *launcher, script("import oneflow, polymp; polymp.init()"), code=1)
    assert (
        "imported before polymp.init() was called. To accept that, set POLYMP_OPEN_PORTS=1"
        in done.stderr
    )


def test_a_card_would_not_round_products_to_tf32():
    polymp.backend()
    assert os.environ["ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION"] == "0"


@pytest.mark.parametrize("policy", [os.SCHED_OTHER, os.SCHED_IDLE])
def test_threads_wake_without_preempting_unless_the_user_has_a_policy(run_fresh, policy):
    source = f"""if True:
        import os, polymp
        os.sched_setscheduler(0, {policy}, os.sched_param(0))
        earlier = os.listdir("/proc/self/task")
        polymp.to_numpy(polymp.tensor([1.0]) + 1)
        later = set(os.listdir("/proc/self/task")) - set(earlier)
        print(*{{os.sched_getscheduler(int(thread)) for thread in later}})
    """
    expected = os.SCHED_BATCH if policy == os.SCHED_OTHER else policy
    assert run_fresh("-c", source).stdout == f"{expected}\n"
