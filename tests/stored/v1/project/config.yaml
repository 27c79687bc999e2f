datasets:
  data:
    splits: {train: train.csv}
    fields:
      text: {type: text}
      again: {type: text, column: text, tokenizer: {kind: pretrained, name: tokenizer.json}}
      label: {type: label}
    batching: {max_frames: 6}
    lazy: all
results: built
