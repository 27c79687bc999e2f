"""`arguments_for` with Hugging Face models, against each model's own processor on one example at a time."""

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from pipeline import PrepadError
from tests.loading.tiny import tiny
from tests.project import BERT, GPT2, ROBERTA, T5, pretrained, sentences

MARCO, BART = "cross-encoder/ms-marco-MiniLM-L6-v2", "facebook/bart-large-cnn"
PAIRS = [
    {"a": "How many people live in Berlin?", "b": "Berlin has about 3.5 million registered inhabitants.", "y": 1},
    {"a": "Ferry times", "b": "The museum is shut on Mondays, and for the whole of the winter too.", "y": 0},
    {"a": "Why is the sky blue in the daytime?", "b": "Air scatters.", "y": 1},
]
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def batch_of(project, fields, **settings):
    project.build(project.write("a.jsonl", PAIRS), fields, **settings)
    (batch,) = project.loader()
    return batch, [PAIRS[row] for row in batch.row]


def pair_fields(name, **options):
    return {
        "pair": {"type": "text", "column": ["a", "b"], "tokenizer": pretrained(name)} | options,
        "y": {"type": "label"},
    }


def scores_alone(model, name, records):
    tokenizer = AutoTokenizer.from_pretrained(name)
    return torch.cat([model(**tokenizer(each["a"], each["b"], return_tensors="pt")).logits for each in records])


def test_the_ms_marco_cross_encoder_gives_its_own_scores(project, hub):
    batch, records = batch_of(project, {"pair": pair_fields(hub(MARCO))["pair"]})
    model = AutoModelForSequenceClassification.from_pretrained(MARCO)
    scores = model(**batch.arguments_for(model)).logits
    torch.testing.assert_close(scores, scores_alone(model, MARCO, records), atol=1e-4, rtol=0)
    assert scores[records.index(PAIRS[0])] > 8


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("bert", BERT), ("electra", BERT), ("distilbert", BERT), ("roberta", ROBERTA), ("gpt2", GPT2), ("llama", GPT2)],
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_classifier_of_pairs_gives_its_own_logits_and_loss(project, hub, model_type, name, side):
    batch, records = batch_of(project, pair_fields(hub(name), pad_side=side))
    vocabulary = batch.naming.vocabularies["pair"]
    sizes = {"vocab_size": vocabulary.size, "pad_token_id": vocabulary.pad_id, "is_decoder": False}
    model = tiny(model_type, AutoModelForSequenceClassification, **sizes)
    if side == "left" and name != GPT2:
        with pytest.raises(PrepadError, match="pad_side: right"):
            batch.arguments_for(model)
        return
    output, expected = model(**batch.arguments_for(model)), scores_alone(model, name, records)
    torch.testing.assert_close(output.logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(expected, batch.y))


@pytest.mark.parametrize("rename", [{}, {"pair_ids": "input_ids"}, {"pair_mask": "attention_mask", "y": "labels"}])
def test_no_wrapper_or_rename_makes_the_mask_or_the_type_ids_vanish(project, hub, tmp_path, rename):
    batch, records = batch_of(project, pair_fields(hub(BERT)), rename=rename)
    model = tiny("bert", AutoModelForSequenceClassification, vocab_size=30522, is_decoder=False)
    expected = scores_alone(model, BERT, records)
    adapted = get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).eval()
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(adapted)
        for wrapped in (model, model.forward, adapted, parallel, torch.compile(parallel, backend="eager")):
            inputs = batch.arguments_for(wrapped)
            assert inputs.keys() == {"input_ids", "attention_mask", "token_type_ids", "labels"}
            if not rename:
                torch.testing.assert_close(wrapped(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.distributed.destroy_process_group()


def translation_fields(name, **options):
    target = {"type": "text", "tokenizer": {"kind": "shared", "field": "a"}, "labels": "teacher_forcing"}
    return {"a": {"type": "text", "tokenizer": pretrained(name)}, "b": target | options}


def seq2seq(model_type):
    if model_type == "t5":
        return AutoModelForSeq2SeqLM.from_pretrained(T5)
    return tiny(model_type, AutoModelForSeq2SeqLM, vocab_size=50265, is_decoder=False, eos_token_id=2, bos_token_id=0)


@pytest.mark.parametrize(("model_type", "name"), [("t5", T5), ("bart", BART), ("mbart", BART)])
def test_an_encoder_decoder_gives_its_own_loss_and_generates_the_same(project, hub, model_type, name):
    hub(T5)
    batch, records = batch_of(project, translation_fields(name))
    model, tokenizer = seq2seq(model_type), AutoTokenizer.from_pretrained(name)
    own = [tokenizer(each["a"], text_target=each["b"], return_tensors="pt") for each in records]
    total = sum(model(**each).loss * each.labels.numel() for each in own)
    torch.testing.assert_close(
        model(**batch.arguments_for(model)).loss, total / sum(each.labels.numel() for each in own)
    )
    generated = model.generate(**batch.arguments_for(model.generate), min_new_tokens=4, max_new_tokens=4)
    assert generated.tolist() == [
        model.generate(each.input_ids, min_new_tokens=4, max_new_tokens=4)[0].tolist() for each in own
    ]


@pytest.mark.parametrize("start", ["</s>", 2])
def test_decoder_start_gives_a_model_of_your_own_what_bart_gets(project, hub, start):
    hub(T5)
    batch, _ = batch_of(project, translation_fields(BART, decoder_start=start))
    expected = batch.arguments_for(seq2seq("bart"))
    assert torch.equal(batch.labels, expected["labels"]) and batch.decoder_input_ids[0, :2].tolist() == [2, 0]
    assert torch.equal(batch.decoder_input_ids[batch.decoder_mask], expected["decoder_input_ids"][batch.decoder_mask])
    with pytest.raises(PrepadError, match="no token '<go>'"):
        batch_of(project, translation_fields(BART, decoder_start="<go>"))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt"])
def test_a_causal_model_gives_its_own_loss_and_generates_the_same(project, model_type, side):
    project.build(
        project.write("a.txt", sentences(5)), {"text": {"type": "text", "labels": "causal", "pad_side": side}}
    )
    (batch,), model = project.loader(), tiny(model_type, pad_token_id=0)
    own = [ids[mask][None] for ids, mask in zip(batch.text_ids, batch.text_mask, strict=True)]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in own if ids.numel() > 1)
    torch.testing.assert_close(model(**batch.arguments_for(model)).loss, total / batch.step_totals.tokens)
    options = {"min_new_tokens": 3, "max_new_tokens": 3}
    generated = model.generate(**batch.arguments_for(model.generate), **options)
    assert generated[:, -3:].tolist() == [model.generate(ids, **options)[0, -3:].tolist() for ids in own]


def test_prompt_tuning_gets_padded_rows_as_it_puts_tokens_before_each(project):
    project.build(project.write("a.txt", sentences(8, longest=9)), batching={"pack": {"length": 32}, "batch_size": 4})
    model = get_peft_model(tiny("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    (batch,) = project.loader()
    inputs = batch.arguments_for(model)
    assert len(inputs["input_ids"]) == len(batch) == 8 and model(**inputs).loss.isfinite()


def test_a_tagger_takes_the_tags_and_a_regressor_the_number(project):
    fields = {"words": {"type": "text"}, "tags": {"type": "tags", "of": "words"}, "score": {"type": "number"}}
    records = [{"words": ["a", "b"], "tags": ["X", "Y"], "score": 0.5}, {"words": ["b"], "tags": ["Y"], "score": 2}]
    project.build(project.write("a.jsonl", records), fields)
    (batch,) = project.loader()
    for head, key in (("Token", "tags"), ("Sequence", "score")):
        kind = getattr(transformers, f"AutoModelFor{head}Classification")
        model = tiny("bert", kind, is_decoder=False, num_labels=1 + (key == "tags"))
        inputs = batch.arguments_for(model)
        assert inputs["labels"] is batch[key] and model(**inputs).loss.isfinite()


def test_it_asks_where_it_cannot_tell(project):
    fields = {
        "a": {"type": "text"},
        "b": {"type": "text"},
        "y": {"type": "label"},
        "z": {"type": "number", "column": "y"},
    }
    (batch, _), model = batch_of(project, fields), tiny("bert", AutoModelForSequenceClassification, is_decoder=False)
    with pytest.raises(PrepadError, match=r"(?s)the input .* a, b.*input_field='name'"):
        batch.arguments_for(model)
    with pytest.raises(PrepadError, match=r"(?s)the labels .* y, z.*labels_field='name'"):
        batch.arguments_for(model, input_field="b")
    inputs = batch.arguments_for(model, input_field="b", labels_field="y")
    assert inputs["input_ids"] is batch.b_ids and torch.equal(inputs["attention_mask"], batch.b_mask.long())
    with pytest.raises(PrepadError, match="does not take a, z"):
        batch.arguments_for(model, input_field="b", labels_field="y", unused="error")


def test_an_encoder_that_takes_no_mask_is_refused(project):
    batch, _ = batch_of(project, {"a": {"type": "text"}})
    with pytest.raises(PrepadError, match="takes no attention_mask"):
        batch.arguments_for(tiny("fnet", transformers.AutoModel))


def test_a_module_of_your_own_with_their_parameter_names_gets_the_same(project, hub):
    def forward(input_ids, attention_mask=None, token_type_ids=None, labels=None, **rest): ...

    batch, _ = batch_of(project, pair_fields(hub(BERT)))
    assert batch.arguments_for(forward).keys() == {"input_ids", "attention_mask", "token_type_ids", "labels"}
