"""`transform`, and the transforms that come with prepad."""

import pytest
import torch

from pipeline import PrepadError, ShardDataset
from pipeline.transforms import mask_tokens
from tests.project import BERT, as_lists, pretrained, sentences

MASKABLE = {"text": {"type": "text", "tokenizer": {"kind": "word", "special_tokens": ["<mask>"]}, "eos": True}}


def by_rows(batches):
    return {tuple(each["row"]): each for each in as_lists(batch for batch in batches if not batch.is_filler)}


def test_a_stored_batch_gets_one_augmentation_an_epoch_whoever_serves_it(project):
    project.build(project.write("a.txt", sentences(200)), MASKABLE)
    loader = project.loader(transform=mask_tokens)
    batches = iter(loader)
    head, state = [next(batches) for _ in range(3)], loader.state_dict()
    expected = by_rows([*head, *batches])
    ranks = [project.loader(transform=mask_tokens, rank=rank, world_size=3, accumulate=2) for rank in range(3)]
    for each in ranks:
        each.load_state_dict(state)
    assert by_rows([*head, *(batch for each in ranks for batch in each)]) == expected
    assert by_rows(ShardDataset(project.dataset, transform=mask_tokens)) == expected
    assert by_rows(loader) != expected != by_rows(project.loader(transform=mask_tokens, seed=1))


def test_masking_has_bert_s_shares_and_spares_special_tokens(project, hub):
    fields = {"text": {"type": "text", "tokenizer": pretrained(hub(BERT))}}
    project.build(project.write("a.txt", sentences(3000)), fields, batching={"max_frames": 10**6})
    (plain,), (masked,) = project.loader(), project.loader(transform=mask_tokens)
    chosen, is_word = masked.labels != -100, plain.text_ids > 103
    assert torch.equal(masked.labels[chosen], plain.text_ids[chosen]) and not chosen[~is_word].any()
    assert torch.equal(masked.text_ids[~chosen], plain.text_ids[~chosen])
    shares = chosen[is_word], masked.text_ids[chosen] == 103, masked.text_ids[chosen] == plain.text_ids[chosen]
    assert [float(share.float().mean()) for share in shares] == pytest.approx([0.15, 0.8, 0.1], abs=0.01)


def test_a_filler_stays_without_labels_and_mistakes_are_explained(project):
    project.build(project.write("a.txt", sentences(3)), MASKABLE)
    (filler,) = project.loader(transform=mask_tokens(probability=1), rank=1, world_size=2)
    assert filler.is_filler and (filler.labels == -100).all()
    with pytest.raises(PrepadError, match="not a dict"):
        list(project.loader(transform=lambda batch, generator: dict(batch)))
    project.build("a.txt")
    with pytest.raises(PrepadError, match="no mask token"):
        list(project.loader(transform=mask_tokens))
