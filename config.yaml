# `snakemake --cores 8` builds each dataset below into results/<name>/.
# Paths are relative to the working directory. Every key is in docs/config.md; more tasks are in docs/recipes.md.
datasets:
  intents:                                # classification, from CSV
    splits:
      train: data/intents/train.csv       # a path, glob or folder, or a list of them
      test: data/intents/test.csv
    fields:
      text:                               # served as text_ids, text_mask and text_lengths
        type: text
        tokenizer: {kind: word}           # fitted on train; or {kind: pretrained, name: bert-base-uncased}
        max_length: 256
      label: {type: label, column: category}    # `column` defaults to the field's name
    batching:
      max_frames: 64                      # rows x padded length; on a GPU, start from 8192
    shards: {format: arrow}               # or pt
    lazy: none                            # process or all leave work to the training job
    cache: processed                      # none or loaded keep less

  translation:                            # from line-aligned text files
    splits:
      train: {source: data/phrases/train.en, target: data/phrases/train.de}
    fields:
      source: {type: text, tokenizer: {kind: bpe, vocab_size: 120}, eos: true}
      target: {type: text, tokenizer: {kind: shared, field: source}, bos: true, eos: true, labels: teacher_forcing}
    batching: {max_frames: 96}
    shards: {format: pt}

  notes:                                  # language modelling, from JSON Lines
    splits:
      train: data/notes.jsonl
    fields:
      text: {type: text, tokenizer: {kind: char}, eos: true, labels: causal}
    batching: {max_frames: 256}

  questions:                              # from a nested JSON document
    splits:
      train: data/questions.json
    read: {records: topics.questions}     # each question also sees its topic's keys
    fields:
      input: {type: text, column: [question, passage], tokenizer: {kind: word, lowercase: true}, eos: true}
      answer: {type: text, tokenizer: {kind: shared, field: input}}
    batching: {batch_size: 2}
