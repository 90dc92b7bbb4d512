"""Which device a rank takes, for any number of cards."""

import pytest

from polymp import SetupError
from polymp.distributed.devices import choose_device


def devices(device, cards, ranks, can_share):
    return [choose_device(device, cards, rank, ranks, can_share) for rank in range(ranks)]


@pytest.mark.parametrize("can_share", [False, True])
@pytest.mark.parametrize(
    ("device", "cards", "expected"),
    [
        (None, 0, ["cpu", "cpu"]),
        (None, 1, ["cuda:0"]),
        (None, 2, ["cuda:0", "cuda:1"]),
        (None, 8, ["cuda:0", "cuda:1"]),
        ("cpu", 2, ["cpu", "cpu"]),
        ("cuda", 2, ["cuda:0", "cuda:1"]),
        ("cuda:0", 1, ["cuda:0", "cuda:0"]),
        ("cuda:3", 4, ["cuda:3", "cuda:3"]),
    ],
)
def test_choices_that_do_not_depend_on_sharing(device, cards, expected, can_share):
    assert devices(device, cards, len(expected), can_share) == expected


@pytest.mark.parametrize(("cards", "indices"), [(1, [0, 0]), (2, [0, 1, 0]), (2, [0, 1, 0, 1])])
def test_too_few_cards_are_shared_or_left_by_every_rank(cards, indices):
    ranks = len(indices)
    assert devices(None, cards, ranks, can_share=True) == [f"cuda:{n}" for n in indices]
    assert devices(None, cards, ranks, can_share=False) == ["cpu"] * ranks


@pytest.mark.parametrize("can_share", [False, True])
@pytest.mark.parametrize(("device", "cards"), [("cuda:1", 1), ("cuda", 1), ("cuda", 0)])
def test_a_named_card_that_is_missing_is_refused(device, cards, can_share):
    with pytest.raises(SetupError, match=f"needs CUDA device 1, but .* sees {cards}"):
        choose_device(device, cards, 1, 2, can_share)


def test_no_rank_moves_to_the_cpu_alone():
    """A launcher may leave LOCAL_WORLD_SIZE unset. Rank 0 then sees no shortage of cards."""
    assert choose_device(None, 1, 0, 1, can_share=False) == "cuda:0"
    with pytest.raises(SetupError, match="needs CUDA device 1"):
        choose_device(None, 1, 1, 1, can_share=False)
