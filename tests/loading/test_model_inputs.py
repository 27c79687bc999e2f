"""`arguments_for` and the masks."""

import functools

import pytest
import torch
from torch import nn

from pipeline import Batch, PrepadError, masks, pad_batch

BATCH = Batch({"ids": torch.ones(2), "mask": torch.ones(2), "row": torch.ones(2)}, 2, (2, 2))


class Model(nn.Linear):
    def forward(self, ids, *, mask=None, scale=1):
        return ids


def test_arguments_follow_the_signature_through_every_wrapper(tmp_path):
    model = Model(1, 1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        modules = [model, parallel, nn.DataParallel(model), torch.compile(model), torch.compile(parallel)]
        functions = [
            torch.no_grad()(model.forward),
            functools.partial(model.forward, scale=2),
            torch.compile(model.forward),
        ]
        for target in (*modules, *(module.forward for module in modules), *functions):
            assert list(BATCH.arguments_for(target)) == ["ids", "mask"], target
    finally:
        torch.distributed.destroy_process_group()
    assert list(BATCH.arguments_for(lambda ids, **rest: None)) == ["ids", "mask", "row"]


def test_one_error_lists_all_that_is_missing_and_unused_keys_are_a_choice():
    with pytest.raises(PrepadError, match="needs a, b, but the batch offers ids, mask, row"):
        BATCH.arguments_for(lambda ids, a, *, b: None)
    with pytest.warns(UserWarning, match="does not take row"):
        BATCH.arguments_for(Model(1, 1), unused="warn")
    with pytest.raises(PrepadError, match="does not take row"):
        BATCH.arguments_for(Model(1, 1), unused="error")


def test_masks_from_lengths():
    lengths = torch.tensor([2, 0])
    assert masks.data_mask(lengths, 3).tolist() == [[True, True, False], [False] * 3]
    assert masks.padding_mask(lengths, 3, left=True)[0].tolist() == [True, False, False]
    assert masks.float_mask(lengths, 3)[0].tolist() == [1.0, 1.0, 0.0]
    assert torch.equal(masks.causal_mask(4), nn.Transformer.generate_square_subsequent_mask(4) == 0)
    assert masks.additive_mask(masks.data_mask(lengths, 3), torch.float16).softmax(1)[0].tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize(("left", "right"), [(None, None), (1, 0), (0, 0), (None, 2)])
def test_a_context_window_equals_a_loop_and_leaves_no_row_empty(left, right):
    lengths = [6, 2, 0]
    allowed = masks.context_mask(masks.data_mask(torch.tensor(lengths), 6), left, right)
    near = range(-(9 if left is None else left), (9 if right is None else right) + 1)
    assert allowed.tolist() == [
        [[k == q or (k < n and k - q in near) for k in range(6)] for q in range(6)] for n in lengths
    ]
    assert not torch.zeros(3, 6, 6).masked_fill(~allowed, -torch.inf).softmax(2).isnan().any()


def test_lengths_after_convolutions_equal_what_the_layers_give():
    stack = nn.Sequential(
        nn.Conv1d(1, 1, 3, 2),
        nn.ReLU(),
        nn.Conv1d(1, 1, 5, padding="same"),
        nn.Conv1d(1, 1, 3, 2, padding=1, dilation=2),
        nn.MaxPool1d(2, 3, ceil_mode=True),
        nn.ConvTranspose1d(1, 1, 4, 2, padding=1),
    )
    assert masks.lengths_after(torch.arange(20, 70), stack).tolist() == [
        stack(torch.ones(1, 1, n)).shape[2] for n in range(20, 70)
    ]
    assert masks.lengths_after(torch.tensor([0, 9]), [nn.Conv2d(1, 1, (1, 3), (1, 2))], axis=1).tolist() == [0, 4]


def test_sinusoidal_positions_start_at_the_first_token_and_are_zero_on_padding():
    table = masks.sinusoidal_positions(torch.tensor([[False, True, True]]), 4)[0]
    one, slow = torch.tensor(1.0), torch.tensor(0.01)
    torch.testing.assert_close(
        table, torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1], [one.sin(), one.cos(), slow.sin(), slow.cos()]])
    )


def test_further_values_join_the_batch_s_and_a_name_given_twice_is_reported():
    def loss(logits, ids, scale): ...

    assert BATCH.arguments_for(loss, {"logits": 1, "hidden": 2}, scale=3) == {"logits": 1, "ids": BATCH.ids, "scale": 3}
    for more, values in (([{"ids": 1}], {}), ([], {"ids": 1}), ([{"logits": 1}], {"logits": 2})):
        with pytest.raises(PrepadError, match=r"(ids|logits) is given twice"):
            BATCH.arguments_for(loss, *more, **values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64])
@pytest.mark.parametrize("side", ["right", "left"])
def test_pad_batch_keeps_the_type_and_the_gradients_of_tensors(dtype, side):
    pieces = [torch.randn(length, 2, dtype=dtype, requires_grad=True) for length in (3, 0, 1)]
    values, mask, lengths = pad_batch(pieces, -1, pad_side=side)
    assert torch.equal(values, nn.utils.rnn.pad_sequence(pieces, True, -1, side)) and values.dtype == dtype
    assert mask.sum(1).tolist() == lengths.tolist() == [3, 0, 1]
    (2 * values).sum().real.backward()
    assert all((piece.grad == 2).all() for piece in pieces if len(piece))
