datasets:
  bytes:
    splits: {train: data/intents/train.csv, test: data/intents/test.csv}
    fields:
      text: {type: "examples.byte_field:Bytes", max_length: 64}
      label: {type: label, column: category}
    batching: {max_frames: 256}
