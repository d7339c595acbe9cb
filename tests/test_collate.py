import pytest
import torch

import ddpx


def test_many_lengths_become_a_few_shapes():
    collate = ddpx.PaddingCollate([16, 4, 64])
    assert {collate([torch.ones(length), torch.ones(1)]).shape for length in range(65)} == {
        (2, 4),
        (2, 16),
        (2, 64),
    }


def test_fields_get_their_own_padding_and_the_rest_is_collated_as_usual():
    collate = ddpx.PaddingCollate([3], padding={"ids": 0, "labels": -100})
    samples = [
        {"ids": ids, "labels": torch.tensor(ids), "xy": torch.ones(2), "name": "=1"} for ids in ([5], [6, 7])
    ]
    batch = collate(samples)
    assert batch["ids"].tolist() == [[5, 0, 0], [6, 7, 0]]
    assert batch["labels"].tolist() == [[5, -100, -100], [6, 7, -100]]
    assert (batch["xy"].shape, batch["name"]) == ((2, 2), ["=1", "=1"])
    tokens, classes = ddpx.PaddingCollate([2])([([1], 8), ([2, 3], 9)])
    assert (tokens.tolist(), classes.tolist()) == ([[1, 0], [2, 3]], [8, 9])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([[2]], "length 3, above the largest size, 2"), ([[]], "sizes"), ([[4], {"id": 0}], "'id'")],
)
def test_nothing_is_cut_or_ignored_in_silence(arguments, cause):
    with pytest.raises(ddpx.DDPXError, match=cause):
        ddpx.PaddingCollate(*arguments)([{"ids": [1, 2, 3]}])
