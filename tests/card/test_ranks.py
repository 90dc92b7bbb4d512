"""Two ranks with a card each, which make NCCL's calls."""

import functools

import pytest
import torch
from card_samples import CONFIG, tokens
from simulated_card import state

import polymp
from polymp import models, nn
from polymp.conformance.samples import assert_close, from_every_rank, own_share
from polymp.distributed.mesh import current_mesh

LAYOUTS = {
    "ZeRO 3": ({}, {"zero": 3, "recompute": True}),
    "tensor parallel": ({"tp": 2, "sequence_parallel": True}, {}),
    "pipeline": ({"pp": 2}, {"micro_batch_size": 2}),
}


def follows_data_parallel(layout, compile):
    def losses(mesh, options):
        polymp.init(seed=0, **mesh)
        settings = {"optimizer": polymp.SGD(0.1), "count_fn": models.count_tokens}
        model = models.Llama(models.LlamaConfig(CONFIG.vocab_size, 32, 32, 2, 4, 2))
        # A loss of the user's own makes ZeRO 3 watch the shards that it prefetches.
        own_loss = functools.partial(models.next_token_loss)
        trainer = polymp.Trainer(model, own_loss, **settings, **options)
        found = [trainer.step(own_share(tokens(step))).loss for step in range(3)]
        assert bool(trainer.plan()["compiled"]) == options.get("compile", False)
        return found

    expected, (mesh, options) = losses({}, {}), LAYOUTS[layout]
    state.calls.clear()
    assert_close(losses(mesh, options | {"compile": compile}), expected, 1e-5)
    assert current_mesh().device == f"cuda:{current_mesh().rank}"
    assert state.calls["nccl send" if layout == "pipeline" else "nccl _reduce_scatter_base"]


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_follows_data_parallel(on_two_ranks, layout, compile):
    on_two_ranks("test_ranks", "follows_data_parallel", layout=layout, compile=compile)


def only_the_cards_generators_differ():
    polymp.init(seed=0, tp=2)
    layer = nn.ColumnParallelLinear(4, 4).cuda()
    layer(torch.ones(1, 4, device="cuda"))  # its output is split, so the ranks switch streams
    host, card = (from_every_rank(torch.rand(3, device=device)) for device in ("cpu", "cuda"))
    assert (host[0] == host[1]).all()
    assert (card[0] != card[1]).all()


def test_tensor_ranks_keep_the_hosts_generator_equal(on_two_ranks):
    on_two_ranks("test_ranks", "only_the_cards_generators_differ")
