"""What Paddle does on a card, as far as a CPU can show it."""

import json
import socket

import numpy as np
import paddle

import polymp
from polymp import ops
from polymp.conformance.samples import assert_close, normal
from polymp_paddle.kernels import flash_attention


def test_the_call_for_the_flash_kernel_has_attentions_meaning():
    """On a CPU, Paddle answers the same call with its unfused kernel."""
    polymp.init()
    operands = [polymp.tensor(normal(2, heads, 5, 8, seed=n)) for n, heads in enumerate([4, 2, 2])]
    for causal in False, True:
        expected = ops.attention(*operands, causal=causal, scale=0.7)
        assert_close(flash_attention(*operands, causal, 0.7), expected.numpy(), 1e-5)


def test_a_state_for_several_cards_resumes_with_the_generator_that_has_drawn():
    """Checkpoints of 0.1.0 hold a generator for each card that was visible."""
    polymp.init(seed=3)
    runtime = polymp.backend().runtime
    (unused,) = runtime.encode_random_state(runtime.random_state())
    paddle.rand([5])
    ((device, seed, offset, engine),) = runtime.encode_random_state(runtime.random_state())
    expected = paddle.rand([5]).numpy()
    drawn = device, seed, offset + 4, engine  # only a card's generator counts its draws
    runtime.set_random_state(
        runtime.decode_random_state(json.loads(json.dumps([unused, drawn, unused])))
    )
    np.testing.assert_array_equal(paddle.rand([5]).numpy(), expected)


def test_a_master_port_that_is_taken_is_refused(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        errors = start("-c", "import polymp; polymp.init()", **place).communicate(timeout=120)[1]
    assert f"SetupError: Rank 0 cannot open port {port}" in errors


def test_the_transport_for_cards_keeps_the_time_limit(start, script):
    """Its group is gloo's here, which would give up only after 30 s."""
    source = """
        import time, paddle, polymp
        from polymp_paddle.runtime import PaddleTransport

        def connect(partition):
            world = paddle.distributed.get_group()
            return PaddleTransport(world.process_group, world.nranks)

        polymp.backend().runtime.connect = connect
        group = polymp.init(timeout=2).world_group
        print(polymp.to_numpy(group.all_reduce(polymp.tensor([1.0]))))
        if group.rank == 1:
            time.sleep(600)
        group.barrier()
    """
    command = "-m", "polymp", "launch", "--nproc", 2, script(source)
    output, errors = start(*command, POLYMP_TRANSPORT="native").communicate(timeout=120)
    assert output.count("[2.]") == 2
    assert "Rank 0 waited 2 s in all_reduce" in errors
    assert errors.endswith("polymp: rank 1 stalled, so the run has ended.\n")
