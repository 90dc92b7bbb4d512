"""Which device a rank takes, for any number of cards."""

import pytest

from polymp import SetupError
from polymp.distributed.devices import choose_device, why_unusable
from polymp_oneflow.cards import missing_kernels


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


@pytest.mark.parametrize(
    ("device", "cards", "expected"),
    [(None, 4, "cuda:3"), ("cuda", 4, "cuda:3"), ("cuda:0", 4, "cuda:0"), (None, 0, "cpu")],
)
def test_an_assigned_card_replaces_the_local_ranks(device, cards, expected):
    assert choose_device(device, cards, 1, 2, can_share=False, assigned=3) == expected


def test_an_assigned_card_that_is_missing_is_refused():
    with pytest.raises(SetupError, match=r"needs CUDA device 3, but .* sees 2"):
        choose_device(None, 2, 1, 2, can_share=False, assigned=3)


def test_a_card_without_kernels_sends_the_node_to_the_cpu_or_is_refused():
    def problem(index):
        return missing_kernels("0.9.0", 11070, [(8, 0), (9, 0)][index])

    for chosen in "cuda:0", "cuda:1":
        assert "CUDA device 1 cannot be used" in why_unusable(None, chosen, range(2), problem)
    assert why_unusable(None, "cuda:0", range(1), problem) is None
    assert why_unusable("cuda", "cuda:0", range(2), problem) is None
    with pytest.raises(SetupError, match=r"device is 'cuda'.* 6.0 to 8.x, and this card has 9.0"):
        why_unusable("cuda", "cuda:1", range(2), problem)


@pytest.mark.parametrize(
    ("cuda", "usable"), [(11070, [60, 75, 86, 89]), (11080, [60, 75, 86, 89, 90])]
)
def test_the_cards_that_oneflow_has_kernels_for(cuda, usable):
    cards = [52, 60, 75, 86, 89, 90, 120]
    assert [n for n in cards if not missing_kernels("0.9.0", cuda, divmod(n, 10))] == usable
