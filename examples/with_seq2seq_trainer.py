"""Fine-tune an encoder-decoder: python examples/with_seq2seq_trainer.py results/answers google-t5/t5-small

The dataset needs a source and a target with the model's tokenizer, and a `test` split.
"""

import sys

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainingArguments

from pipeline import ShardDataset
from pipeline.huggingface import ShardSeq2SeqTrainer

folder, name = sys.argv[1:]
model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
arguments = Seq2SeqTrainingArguments("seq2seq", predict_with_generate=True, logging_strategy="epoch")
trainer = ShardSeq2SeqTrainer(model, arguments, train_dataset=ShardDataset(folder, "train"))
trainer.train()
for ids in trainer.predict(ShardDataset(folder, "test")).predictions:  # in the order of the source files
    print("generated:", tokenizer.decode(ids[ids >= 0], skip_special_tokens=True))
