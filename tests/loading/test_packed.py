"""Packed rows into Hugging Face models: each example must give what it gives alone."""

import os

import pytest
import torch
from transformers import AutoModelForMaskedLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline import PrepadError, ShardLoader, build, causal_lm_inputs
from pipeline.loading.packed import ENCODERS, KEEP_EXAMPLES_APART, READ_PADDING
from pipeline.transforms import mask_tokens
from tests.loading.tiny import tiny
from tests.project import sentences

STAY_PACKED = ["llama", "gpt2", "gemma3_text", "gemma3", "qwen3_moe", "gpt_oss"]
GET_PADDED = "qwen3_5_text qwen3_next lfm2 jamba rwkv llama4_text roberta bart bloom mamba"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    (folder / "train.txt").write_text("\n".join(sentences(12, longest=16)))
    text = {"type": "text", "tokenizer": {"kind": "word", "special_tokens": ["<mask>"]}, "eos": True}
    dataset = {
        "splits": {"train": folder / "train.txt"},
        "fields": {"text": text},
        "batching": {"pack": {"length": 40}, "batch_size": 2},
    }
    return build({"datasets": {"data": dataset}, "results": folder / "results"}, quiet=True)["data"]


def examples_of(batch):
    borders = batch.cu_seqlens[1:-1].tolist()
    ids, labels = (batch[key][batch.text_mask].tensor_split(borders) for key in ("text_ids", "labels"))
    assert len(ids) > len(batch.text_ids)
    return [{"input_ids": own[None], "labels": targets[None]} for own, targets in zip(ids, labels, strict=True)]


@torch.no_grad()
def alone(model, batch):
    """The logits of every token, and the loss, from one example at a time."""
    examples = examples_of(batch)
    outputs = [model(**example) for example in examples]
    counts = [(example["labels"] != -100).sum() for example in examples]
    loss = sum(output.loss * count for output, count in zip(outputs, counts, strict=True) if count) / sum(counts)
    return torch.cat([output.logits[0] for output in outputs]), loss


@torch.no_grad()
def assert_as_if_alone(model, batch, expected):
    """Returns whether the rows stayed packed."""
    inputs = batch.arguments_for(model)
    output, is_packed = model(**inputs), len(inputs["input_ids"]) == len(batch.text_ids)
    logits = (
        output.logits[batch.text_mask if is_packed else inputs["attention_mask"].bool()]
        if (is_packed or "attention_mask" in inputs)
        else output.logits[torch.arange(output.logits.shape[1]) < batch.cu_seqlens.diff()[:, None]]
    )
    torch.testing.assert_close(output.loss, expected[1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits, expected[0], atol=2e-3, rtol=2e-3)
    return is_packed


@pytest.mark.parametrize("model_type", STAY_PACKED + GET_PADDED.split())
def test_a_causal_model_sees_each_example_as_if_alone(packed, model_type):
    model, batch = tiny(model_type), next(iter(ShardLoader(packed)))
    assert assert_as_if_alone(model, batch, alone(model, batch)) == (model_type in STAY_PACKED)


@pytest.mark.skipif(not os.environ.get("PREPAD_SLOW_TESTS"), reason="PREPAD_SLOW_TESTS is not set")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_so_does_every_causal_architecture(packed, model_type):
    batch = next(iter(ShardLoader(packed)))
    try:
        model = tiny(model_type)
        expected = alone(model, batch)
    except Exception as error:
        assert model_type not in KEEP_EXAMPLES_APART
        pytest.skip(f"it does not run when made tiny: {error!r:.200}")
    if model_type in READ_PADDING:
        with pytest.raises(PrepadError, match="batch_size: 1"):
            batch.arguments_for(model)
        return
    assert assert_as_if_alone(model, batch, expected) == (model.config.model_type in KEEP_EXAMPLES_APART)
    if model_type in KEEP_EXAMPLES_APART:
        assert_as_if_alone(tiny(model_type, attention="eager"), batch, expected)
        assert model.train()(**batch.arguments_for(model)).loss.isfinite()


def test_a_subclass_that_brings_its_own_layers_gets_padded_rows(packed):
    model, batch = tiny("llama"), next(iter(ShardLoader(packed)))
    model.model.__class__ = type("Remote", (type(model.model),), {"__module__": "transformers_modules.remote"})
    assert not assert_as_if_alone(model, batch, alone(model, batch))


@pytest.mark.parametrize("model_type", [*ENCODERS, "distilbert", "modernbert", "deberta-v2"])
@pytest.mark.parametrize("attention", [None, "eager"])
def test_a_masked_model_attends_both_ways_within_each_example(packed, model_type, attention):
    model = tiny(model_type, AutoModelForMaskedLM, attention, is_decoder=False)
    batch = next(iter(ShardLoader(packed, transform=mask_tokens(probability=0.4))))
    assert assert_as_if_alone(model, batch, alone(model, batch)) == (model_type in ENCODERS)


def test_a_teacher_forcing_batch_is_refused_by_a_causal_model(project):
    project.build(project.write("a.txt", sentences(4)), {"text": {"type": "text", "labels": "teacher_forcing"}})
    (batch,), model = project.loader(), tiny("llama")
    with pytest.raises(PrepadError, match="labels: causal"):
        causal_lm_inputs(batch, model)
    with pytest.raises(PrepadError, match="teacher_forcing"):
        batch.arguments_for(model)
