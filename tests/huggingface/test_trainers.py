"""The trainers, against plain PyTorch, `Trainer` and TRL on the same rows."""

import json
from itertools import pairwise

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    Seq2SeqTrainingArguments,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from pipeline import PrepadError, ShardDataset
from pipeline.huggingface import ShardSeq2SeqTrainer, ShardTrainer, ShardTrainerMixin
from pipeline.huggingface.steps import adding_only_used_rows
from pipeline.transforms import mask_tokens
from tests.loading.tiny import tiny
from tests.project import SMOL, pretrained, sentences

QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "output_dir": "run"}
ONE_PLAIN_STEP = {
    "optim": "sgd",
    "learning_rate": 1,
    "max_grad_norm": 0,
    "max_steps": 1,
    "lr_scheduler_type": "constant",
}
WORDS = {"type": "text", "tokenizer": {"kind": "word", "vocab_size": 100}, "eos": True}
RECORDS = [{"text": text, "y": row % 2, "score": row / 9} for row, text in enumerate(sentences(23, longest=12))]
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "is_decoder": False}
TASKS = {
    "causal": ({"text": WORDS | {"labels": "causal"}}, {"max_frames": 48}),
    "packed": ({"text": WORDS}, {"pack": {"length": 24}, "batch_size": 2}),
    "classes": ({"text": WORDS, "y": {"type": "label"}}, {"max_frames": 48, "max_shapes": 2}),
    "scores": ({"text": WORDS, "score": {"type": "number"}}, {"max_frames": 48, "max_shapes": 2}),
}


class ShardSFTTrainer(ShardTrainerMixin, SFTTrainer):
    pass


class ShardDPOTrainer(ShardTrainerMixin, DPOTrainer):
    pass


def model_for(task):
    if task in ("causal", "packed"):
        return tiny("llama")
    return tiny("bert", AutoModelForSequenceClassification, num_labels=1 + (task == "classes"), **NO_DROPOUT)


def build(project, task):
    """Returns the inputs of each example alone, with its weight in the mean loss."""
    fields, batching = TASKS[task]
    project.build(project.write("a.jsonl", RECORDS), fields, batching=batching)
    examples = []
    for record in RECORDS:
        ids = torch.tensor([project.tokenizer().encode(record["text"]).ids])
        label = {"classes": torch.tensor([record["y"]]), "scores": torch.tensor([record["score"]])}.get(task, ids)
        examples.append(({"input_ids": ids, "labels": label}, max(label.numel() - 1, 1)))
    return examples


def saved_chat_tokenizer():
    """TRL supervises all that follows the prompt, so this template ends a reply with its stop token."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
    )
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def mean_loss(model, examples):
    return sum(model(**inputs).loss * weight for inputs, weight in examples) / sum(weight for _, weight in examples)


def after_one_step(model, examples):
    mean_loss(model, examples).backward()
    return {name: (weight - weight.grad).detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("task", TASKS)
def test_a_step_and_an_evaluation_weigh_every_label_alike(project, task):
    examples, model, dataset = build(project, task), model_for(task), ShardDataset(project.dataset)
    arguments = TrainingArguments(gradient_accumulation_steps=len(dataset), **ONE_PLAIN_STEP, **QUIET)
    trainer, expected = ShardTrainer(model, arguments, train_dataset=dataset), mean_loss(model, examples).item()
    assert len(dataset) > 2 and trainer.evaluate(dataset)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(
        dict(model.named_parameters()), after_one_step(model_for(task), examples), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("accumulate", "max_frames"), [(1, 100), (2, 100), (1, 13), (2, 13)])
def test_steps_of_few_batches_pool_their_rows_and_so_hold_several_lengths(project, accumulate, max_frames):
    records = [{"text": text, "y": row % 2} for row, text in enumerate(sentences(151, longest=12))]
    project.build(project.write("a.jsonl", records), TASKS["classes"][0], batching={"max_frames": max_frames})
    dataset, steps = ShardDataset(project.dataset), {}

    class Recording(ShardTrainer):
        def model_inputs(self, batch):
            steps.setdefault(self.state.global_step, []).extend(batch.row.tolist())
            return super().model_inputs(batch)

    options = {"gradient_accumulation_steps": accumulate, "include_num_input_tokens_seen": "non_padding"}
    arguments = TrainingArguments(**options, **QUIET, **ONE_PLAIN_STEP | {"max_steps": -1, "learning_rate": 0.01})
    arguments.num_train_epochs, count = 2, -(-len(dataset) // accumulate)
    (trainer := Recording(model_for("classes"), arguments, train_dataset=dataset)).train()
    ids, model = [torch.tensor([row]) for row in project.column("text_ids")], model_for("classes")
    assert len(steps) == 2 * count and trainer.state.num_input_tokens_seen == 2 * sum(row.numel() for row in ids)
    for epoch in range(2):
        assert sorted(row for step in range(count) for row in steps[epoch * count + step]) == list(range(151))
    spans = [np.ptp([ids[row].numel() for row in rows]) for rows in steps.values()]
    assert np.median(spans) >= 6 or max_frames == 13
    batch_of = {row: number for number in range(len(dataset)) for row in dataset[number].row.tolist()}
    sources = [{batch_of[row] for row in steps[step]} for step in range(count - 4)]  # A last pool may be short.
    assert all(own.isdisjoint(following) for own, following in pairwise(sources))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for rows in steps.values():
        optimizer.zero_grad()
        mean_loss(model, [({"input_ids": ids[r], "labels": torch.tensor([r % 2])}, 1) for r in rows]).backward()
        optimizer.step()
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["tied", "bfloat16"])
def test_a_step_of_several_passes_gives_the_embeddings_their_whole_gradient(project, variant):
    def new_model():
        model = tiny("llama", tie_word_embeddings=variant == "tied")
        return model.bfloat16() if variant == "bfloat16" else model

    examples, model, rows = build(project, "causal"), new_model(), []

    class Recording(ShardTrainer):
        def model_inputs(self, batch):
            rows.append(batch.row.tolist())
            return super().model_inputs(batch)

    Recording(model, TrainingArguments(**ONE_PLAIN_STEP, **QUIET), train_dataset=ShardDataset(project.dataset)).train()
    expected = after_one_step(new_model(), [examples[row] for own in rows for row in own])
    assert len(rows) == 4 and not model.get_input_embeddings().sparse
    tolerance = 2e-2 if variant == "bfloat16" else 1e-4
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("compiled", [None, "wrapped", "in place", "forward"])
def test_a_compiled_model_is_given_no_sparse_gradient(compiled):
    model = torch.nn.Sequential(table := torch.nn.Embedding(5, 2))
    model(torch.tensor([1])).sum().backward()
    if compiled == "wrapped":
        model = torch.compile(model, backend="eager")
    elif compiled == "in place":
        model.compile(backend="eager")
    elif compiled == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    with adding_only_used_rows(model):
        assert table.sparse == (compiled is None)


def test_a_loss_function_of_your_own_is_told_the_step_s_count(project):
    def summed(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    examples, model, dataset = build(project, "classes"), model_for("classes"), ShardDataset(project.dataset)
    arguments = TrainingArguments(gradient_accumulation_steps=len(dataset), **ONE_PLAIN_STEP, **QUIET)
    trainer = ShardTrainer(model, arguments, train_dataset=dataset, compute_loss_func=summed)
    expected = pytest.approx(mean_loss(model, examples).item(), rel=1e-5)
    assert trainer.evaluate(dataset)["eval_loss"] == expected and trainer.train().training_loss == expected


@pytest.mark.parametrize("task", ["classes", "causal", "packed"])
def test_predictions_and_metrics_come_in_source_order(project, task):
    examples, model, dataset = build(project, task), model_for(task), ShardDataset(project.dataset)
    trainer = ShardTrainer(
        model, TrainingArguments(**QUIET), compute_metrics=lambda both: {"rows": len(both.label_ids)}
    )
    output = trainer.predict(dataset)
    assert output.metrics["test_rows"] == len(RECORDS)
    for predicted, (inputs, _) in zip(output.predictions, examples, strict=True):
        expected = model(**inputs).logits[0].detach().numpy()
        np.testing.assert_allclose(predicted[: len(expected)], expected, atol=1e-4)
    assert task != "classes" or output.label_ids.tolist() == [record["y"] for record in RECORDS]
    assert trainer.evaluate({"a": dataset, "b": dataset}).keys() >= {"eval_a_loss", "eval_b_rows"}


def test_tags_come_back_beside_their_logits(project):
    records = [{"words": text.split(), "tags": [len(word) % 2 for word in text.split()]} for text in sentences(20)]
    fields = {"words": WORDS | {"eos": False}, "tags": {"type": "tags", "of": "words"}}
    project.build(project.write("a.jsonl", records), fields, batching={"max_frames": 64})
    trainer = ShardTrainer(tiny("bert", AutoModelForTokenClassification, **NO_DROPOUT), TrainingArguments(**QUIET))
    logits, labels, _ = trainer.predict(ShardDataset(project.dataset))
    assert [row[row != -100].tolist() for row in labels] == [record["tags"] for record in records]
    assert logits.shape == (*labels.shape, 2)


def test_a_masked_model_trains_with_a_transform(project):
    text = {"type": "text", "tokenizer": {"kind": "word", "vocab_size": 100, "special_tokens": ["<mask>"]}}
    project.build(project.write("a.jsonl", RECORDS), {"text": text}, batching={"max_frames": 12})
    model, dataset = (
        tiny("bert", AutoModelForMaskedLM, **NO_DROPOUT),
        ShardDataset(project.dataset, transform=mask_tokens),
    )
    assert any((batch.labels == -100).all() for batch in dataset)  # Its mean loss is NaN.
    trainer = ShardTrainer(
        model, TrainingArguments(learning_rate=1e-3, **QUIET), train_dataset=dataset, eval_dataset=dataset
    )
    before = trainer.evaluate()["eval_loss"]
    assert np.isfinite(trainer.train().training_loss) and trainer.evaluate()["eval_loss"] < before


def test_the_seq2seq_trainer_generates_in_source_order(project):
    target = {"type": "text", "column": "text", "tokenizer": {"kind": "shared", "field": "text"}, "eos": True}
    fields = {"text": WORDS, "copy": target | {"labels": "teacher_forcing"}}
    project.build(project.write("a.jsonl", RECORDS), fields, batching={"max_frames": 96})
    model, dataset = tiny("bart", AutoModelForSeq2SeqLM, is_decoder=False), ShardDataset(project.dataset)
    arguments = Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=6, max_steps=2, **QUIET)
    trainer = ShardSeq2SeqTrainer(model, arguments, train_dataset=dataset)
    trainer.train()
    output, sources = trainer.predict(dataset), [torch.tensor([ids]) for ids in project.column("text_ids")]
    for generated, labels, ids in zip(output.predictions, output.label_ids, sources, strict=True):
        expected = model.generate(ids, max_length=6)[0].tolist()
        assert generated[: len(expected)].tolist() == expected and labels[: ids.numel()].tolist() == ids[0].tolist()
    examples = [({"input_ids": ids, "labels": ids}, ids.numel()) for ids in sources]
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(model, examples).item(), rel=1e-5)


@pytest.mark.parametrize("batching", [{"max_frames": 128}, {"pack": {"length": 128}, "batch_size": 1}])
def test_the_sft_trainer_has_the_loss_of_trl_s_own_preparation(project, hub, batching):
    texts = sentences(12, longest=6)
    records = [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
        for question, answer in zip(texts[::2], texts[1::2], strict=True)
    ]
    tokenizer = saved_chat_tokenizer()
    chat = {"type": "chat", "column": "messages", "tokenizer": pretrained("tokenizer")}
    project.write("a.jsonl", [{"messages": each["prompt"] + each["completion"]} for each in records])
    project.build("a.jsonl", {"chat": chat}, batching=batching)
    shards, results = ShardDataset(project.dataset), []
    for kind, data, batches in (
        (SFTTrainer, datasets.Dataset.from_list(records), 1),
        (ShardSFTTrainer, shards, len(shards)),
    ):
        model = tiny("llama", vocab_size=len(tokenizer))
        arguments = SFTConfig(gradient_accumulation_steps=batches, bf16=False, **ONE_PLAIN_STEP, **QUIET)
        trainer = kind(model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"], dict(model.named_parameters())))
    assert len(shards) > 1
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_dpo_step_has_the_loss_of_trl_s_own_preparation(project, hub):
    texts, roles = iter(sentences(21, longest=9)), {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    records = [{key: [{"role": role, "content": next(texts)}] for key, role in roles.items()} for _ in range(7)]
    tokenizer, chat = saved_chat_tokenizer(), {"type": "chat", "prompt": "prompt", "tokenizer": pretrained("tokenizer")}
    fields = {side: chat | {"completion": side} for side in ("chosen", "rejected")}
    project.build(project.write("a.jsonl", records), fields, batching={"max_frames": 160, "max_shapes": 2})
    shards, results = ShardDataset(project.dataset), []
    for kind, data, batches in (
        (DPOTrainer, datasets.Dataset.from_list(records), 1),
        (ShardDPOTrainer, shards, len(shards)),
    ):
        model, reference = (tiny("llama", vocab_size=len(tokenizer), initializer_range=size) for size in (0.05, 0.1))
        arguments = DPOConfig(gradient_accumulation_steps=batches, bf16=False, **ONE_PLAIN_STEP, **QUIET)
        trainer = kind(model, reference, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
        results.append((trainer.evaluate()["eval_loss"], trainer.train().training_loss, dict(model.named_parameters())))
    assert len(shards) > 1 and abs(results[0][0] - np.log(2)) > 1e-3
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


# Trains, and notes each row that it is served. With $KILL_AT it dies in that step, as on a lost node.
TRAINING = """
import json, os, sys, torch
from transformers import TrainerCallback, TrainingArguments
from pipeline import ShardDataset
from pipeline.huggingface import ShardTrainer
from tests.loading.tiny import tiny

class Watched(ShardTrainer):
    def model_inputs(self, batch, **options):
        if str(self.state.global_step) == os.environ.get("KILL_AT"):
            self.accelerator.wait_for_everyone()
            os.kill(os.getpid(), 9)
        with open("seen.txt", "a") as file:
            file.write("".join(f"{row}\\n" for row in batch.row.tolist() if row >= 0 and not batch.is_filler))
        return super().model_inputs(batch, **options)

for settings in json.loads(sys.argv[1]):
    resume, dropout = settings.pop("resume", None), settings.pop("dropout")
    model = tiny("llama", attention_dropout=dropout)
    trainer = Watched(model, TrainingArguments(**settings), train_dataset=ShardDataset("results/data"))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    with open(f"{settings['output_dir']}.json", "w") as file:
        output = trainer.predict(ShardDataset("results/data"))
        json.dump([output.metrics["test_loss"], output.label_ids.tolist()], file)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_that_is_killed_in_its_second_epoch_resumes_to_the_same_weights(project, processes):
    examples, batches = build(project, "causal"), len(project.loader())
    steps = -(-batches // (2 * processes))
    usual = QUIET | {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1, "dropout": 0.1}
    whole = QUIET | ONE_PLAIN_STEP | {"gradient_accumulation_steps": batches, "dropout": 0, "output_dir": "one"}
    project.write("train.py", TRAINING)
    project.python(
        "train.py", json.dumps([usual | {"output_dir": "killed"}]), processes=processes, KILL_AT=str(steps + 1)
    )
    runs = [usual | {"output_dir": "killed", "resume": True}, usual | {"output_dir": "undisturbed"}, whole]
    project.python("train.py", json.dumps(runs), processes=processes)

    resumed, undisturbed, one = (load_file(f"{name}/model.safetensors") for name in ("killed", "undisturbed", "one"))
    torch.testing.assert_close(resumed, undisturbed, atol=0, rtol=0)
    seen = list(map(int, (project.root / "seen.txt").read_text().split()))
    assert sorted(seen[: 3 * len(RECORDS)]) == sorted([*range(len(RECORDS))] * 3) and steps > 1 and batches % 2
    torch.testing.assert_close(one, after_one_step(model := tiny("llama"), examples), atol=1e-4, rtol=1e-4)
    model.load_state_dict(one)
    loss, labels = json.loads((project.root / "one.json").read_text())
    assert loss == pytest.approx(mean_loss(model, examples).item(), rel=1e-5)
    assert [[each for each in row if each >= 0] for row in labels] == [ids[1:] for ids in project.column("text_ids")]


def test_a_checkpoint_of_another_order_is_refused(project):
    def train(accumulation, **options):
        settings = QUIET | {"save_strategy": "steps", "save_steps": 1, "max_steps": 1 + accumulation}
        arguments = TrainingArguments(gradient_accumulation_steps=accumulation, **settings)
        ShardTrainer(tiny("llama"), arguments, train_dataset=ShardDataset(project.dataset)).train(**options)

    build(project, "causal")
    train(1)
    with pytest.raises(PrepadError, match="another gradient_accumulation_steps"):
        train(2, resume_from_checkpoint=True)


def test_rows_whose_number_is_missing_are_predicted_but_do_not_count(project):
    examples, model = build(project, "scores")[::3], model_for("scores")
    records = [record if row % 3 == 0 else {"text": record["text"]} for row, record in enumerate(RECORDS)]
    fields = {"text": WORDS, "score": {"type": "number", "optional": True}}
    project.build(project.write("a.jsonl", records), fields, batching={"batch_size": 2})
    dataset, expected = ShardDataset(project.dataset), pytest.approx(mean_loss(model, examples).item(), rel=1e-5)
    arguments = TrainingArguments(gradient_accumulation_steps=len(dataset), **ONE_PLAIN_STEP, **QUIET)
    trainer = ShardTrainer(model, arguments, train_dataset=dataset)
    output = trainer.predict(dataset)
    assert len(output.predictions) == len(RECORDS) and output.metrics["test_loss"] == expected
    assert trainer.train().training_loss == expected and all(each.isfinite().all() for each in model.parameters())
