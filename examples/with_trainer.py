"""Fine-tune a Hugging Face classifier: python examples/with_trainer.py results/intents google-bert/bert-base-uncased

The dataset needs a text field with the model's tokenizer, a `label` field and a `test` split.
"""

import sys

from transformers import AutoModelForSequenceClassification, EvalPrediction, TrainingArguments

from pipeline import ShardDataset
from pipeline.huggingface import ShardTrainer


def accuracy(results: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean()}


folder, name = sys.argv[1:]
train, test = ShardDataset(folder, "train"), ShardDataset(folder, "test")
classes = train.manifest.fields["label"].classes
model = AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(classes)))
arguments = TrainingArguments("classifier", eval_strategy="epoch", logging_strategy="epoch")
ShardTrainer(model, arguments, train_dataset=train, eval_dataset=test, compute_metrics=accuracy).train()
