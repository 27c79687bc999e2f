# For translator.py, in a folder with the files of Multi30k.
datasets:
  multi30k:
    splits:
      train: {source: train.en.gz, target: train.de.gz}
      valid: {source: val.en, target: val.de}
    fields:
      source: {type: text, tokenizer: {kind: bpe, vocab_size: 1000}, eos: true, max_length: 48, overflow: drop}
      target:
        {type: text, tokenizer: {kind: shared, field: source}, bos: true, eos: true, labels: teacher_forcing,
         max_length: 48, overflow: drop}
      reference: {type: string, column: target}
    batching: {max_frames: 1024}
