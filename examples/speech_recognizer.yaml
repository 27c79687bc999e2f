datasets:
  speech:
    splits: {train: data/train}  # a Kaldi folder, with wav.scp and text
    fields:
      audio: {type: audio, speeds: [0.9, 1.0, 1.1], normalize: global}
      text: {type: text, tokenizer: {kind: char, blank: pad}, ctc: {input: audio, subsampling: 4}}
    batching: {max_frames: 8000}
