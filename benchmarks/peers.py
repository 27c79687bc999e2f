"""The peers, as their users would write them: python peers.py NAME INPUT TOKENIZER OUTPUT

Each is at the fastest settings that were found for it on two cores. None of them sorts or pads.
"""

import json
import os
import sys
from collections import Counter
from pathlib import Path

CORES = os.cpu_count()
MAX_LENGTH = None if os.environ.get("NO_MAX_LENGTH") else 512


def load(path, output):
    import datasets

    datasets.disable_progress_bars()
    kind = {".csv": "csv", ".parquet": "parquet"}.get(Path(path).suffix, "json")
    options = {"keep_default_na": False} if kind == "csv" else {}
    return datasets.load_dataset(kind, data_files=path, split="train", cache_dir=f"{output}/cache", **options)


def map_and_save(dataset, function, output, processes=CORES):
    dataset = dataset.map(function, batched=True, num_proc=processes, remove_columns=dataset.column_names)
    dataset.save_to_disk(f"{output}/dataset")


def reference(folder):
    from tokenizers import Tokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Processes are faster here than its threads.
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    if MAX_LENGTH:
        tokenizer.enable_truncation(MAX_LENGTH)
    return tokenizer


def tokenizers(path, folder, output):
    encode = reference(folder).encode_batch_fast
    map_and_save(load(path, output), lambda rows: {"input_ids": [each.ids for each in encode(rows["text"])]}, output)


def tokenizers_1(path, folder, output):
    """Its own environment, since neither prepad nor transformers can be installed beside it."""
    from tokenizers import Tokenizer, Truncation, set_max_threads

    set_max_threads(1)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    if MAX_LENGTH:
        tokenizer.truncation = Truncation(MAX_LENGTH)
    compiled = tokenizer.compile()
    map_and_save(
        load(path, output),
        lambda rows: {"input_ids": [each.ids for each in compiled.encode_batch(rows["text"])]},
        output,
    )


_engines = {}


def gigatoken(path, folder, output):
    def encode(rows):
        import gigatoken

        if folder not in _engines:  # It cannot be pickled, so each process loads its own.
            _engines[folder] = gigatoken.Tokenizer(f"{folder}/tokenizer.json").as_hf()
        limit = {"truncation": True, "max_length": MAX_LENGTH} if MAX_LENGTH else {}
        return {"input_ids": _engines[folder](rows["text"], return_attention_mask=False, **limit)["input_ids"]}

    map_and_save(load(path, output), encode, output)


def datatrove(path, folder, output):
    """`path` is a folder with a file for each core. It has no truncation, and always adds an eos token."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": 1000}
    steps = [JsonlReader(path), DocumentTokenizer(f"{output}/tokens", f"{folder}/tokenizer.json", **options)]
    LocalPipelineExecutor(steps, tasks=CORES, workers=CORES, logging_dir=f"{output}/logs", start_method="fork").run()


def _count(shard, split):
    counts = Counter()
    for rows in shard.iter(1000):
        counts.update(split(" ".join(rows["text"]) if split is str.split else "".join(rows["text"])))
    return counts


def _counted(path, output, split):
    from multiprocessing import Pool

    dataset = load(path, output)
    with Pool(CORES) as pool:
        counts = sum(pool.starmap(_count, [(dataset.shard(CORES, n), split) for n in range(CORES)]), Counter())
    _engines["ids"] = {token: n for n, token in enumerate(sorted(counts, key=lambda t: (-counts[t], t)), 4)}
    Path(output, "vocabulary.json").write_text(json.dumps(_engines["ids"]))

    def encode(rows):
        number = sys.modules["__main__"]._engines["ids"].__getitem__  # Inherited by fork, not hashed and pickled.
        return {"input_ids": [list(map(number, split(text)[:MAX_LENGTH])) for text in rows["text"]]}

    map_and_save(dataset, encode, output)


def word(path, _, output):
    _counted(path, output, str.split)


def char(path, _, output):
    _counted(path, output, str)


def pairs(path, folder, output):
    tokenizer = reference(folder)

    def encode(rows):
        encoded = tokenizer.encode_batch_fast(list(zip(rows["a"], rows["b"], strict=True)))
        return {"input_ids": [each.ids for each in encoded], "token_type_ids": [each.type_ids for each in encoded]}

    map_and_save(load(path, output), encode, output)


def tagging(path, folder, output):
    tokenizer, classes = reference(folder), {"B-NAME": 0, "O": 1}

    def encode(rows):
        encoded, labels = tokenizer.encode_batch(rows["words"], is_pretokenized=True), []
        for each, tags in zip(encoded, rows["tags"], strict=True):
            words = each.word_ids
            labels.append(
                [
                    -100 if at is None or at == last else classes[tags[at]]
                    for at, last in zip(words, [None, *words], strict=False)
                ]
            )
        return {"input_ids": [each.ids for each in encoded], "labels": labels}

    map_and_save(load(path, output), encode, output)


def documents(path, folder, output):
    tokenizer = reference(folder)

    def encode(rows):
        encoded = iter(tokenizer.encode_batch_fast([text for texts in rows["text"] for text in texts]))
        return {"input_ids": [[next(encoded).ids for _ in texts] for texts in rows["text"]]}

    map_and_save(load(path, output), encode, output)


def _tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1))


def _save_prepared(kind, options, path, folder, output, **more):
    """TRL's trainers prepare their datasets when they are made."""
    from transformers import PreTrainedTokenizerFast

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    data, tokenizer = load(path, output), PreTrainedTokenizerFast.from_pretrained(folder)
    trainer = kind(_tiny_model(), args=options, train_dataset=data, processing_class=tokenizer, **more)
    trainer.train_dataset.save_to_disk(f"{output}/dataset")


def trl(path, folder, output):
    """It finds no assistant mask, as the templates mark none."""
    from trl import SFTConfig, SFTTrainer

    quiet = {"use_cpu": True, "report_to": []}
    options = SFTConfig(f"{output}/run", packing=True, max_length=2048, dataset_num_proc=CORES, **quiet)
    _save_prepared(SFTTrainer, options, path, folder, output)


def trl_pairs(path, folder, output):
    from trl import DPOConfig, DPOTrainer

    options = DPOConfig(f"{output}/run", max_length=None, dataset_num_proc=CORES, use_cpu=True, report_to=[])
    _save_prepared(DPOTrainer, options, path, folder, output, ref_model=_tiny_model())


def spans(path, folder, output):
    """The usual preprocessing of question answering."""
    from transformers import PreTrainedTokenizerFast

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    options = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}

    def encode(rows):
        encoded, starts, ends = (
            tokenizer(rows["question"], rows["context"], return_attention_mask=False, **options),
            [],
            [],
        )
        for window, row in zip(encoded.encodings, encoded.pop("overflow_to_sample_mapping"), strict=True):
            start = rows["start"][row]
            first, last = (window.char_to_token(at, 1) for at in (start, start + len(rows["answer"][row]) - 1))
            starts.append(0 if None in (first, last) else first)
            ends.append(0 if None in (first, last) else last)
        return dict(encoded, start_positions=starts, end_positions=ends)

    map_and_save(load(path, output), encode, output)


def whisper(path, folder, output):
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    import soundfile
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def encode(rows):
        sounds = [soundfile.read(Path(path).parent / name, dtype="float32")[0] for name in rows["audio_filepath"]]
        return {"input_features": extractor(sounds, sampling_rate=16000, return_tensors="np").input_features}

    dataset = load(path, output)  # Its cache is the result: a second copy of these features would be slow.
    dataset.map(
        encode,
        batched=True,
        batch_size=8,
        writer_batch_size=64,
        num_proc=CORES,
        remove_columns=dataset.column_names,
        cache_file_name=f"{output}/dataset/features.arrow",
    )


def lhotse_speeds(path, _, output):
    lhotse(path, _, output, speeds=(0.9, 1.1))


def lhotse(path, _, output, speeds=()):
    """Uncompressed, which is faster than its default and is what prepad stores."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # for its workers too
    import torch
    from lhotse import CutSet, Fbank, FbankConfig, NumpyFilesWriter, Recording

    torch.set_num_threads(1)
    records = list(map(json.loads, Path(path).read_bytes().splitlines()))
    whole = {
        name: Recording.from_file(Path(path).parent / name).to_cut() for name in {r["audio_filepath"] for r in records}
    }
    cuts = []
    for row, record in enumerate(records):
        cut = whole[record["audio_filepath"]]
        cut = cut.truncate(offset=record["offset"], duration=record["duration"]) if "offset" in record else cut
        cuts.append(cut.with_id(str(row)))
    cuts = CutSet.from_cuts([*cuts, *(cut.perturb_speed(speed) for speed in speeds for cut in cuts)])
    extractor = Fbank(FbankConfig(high_freq=0))
    options = {"num_jobs": CORES, "storage_type": NumpyFilesWriter, "progress_bar": False}
    cuts.compute_and_store_features(extractor, f"{output}/features", **options).to_file(f"{output}/cuts.jsonl")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
