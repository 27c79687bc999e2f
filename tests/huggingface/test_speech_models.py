"""Whisper and wav2vec2, fed from batches and by their own processors."""

import json

import numpy as np
import pytest
import soundfile
import torch
from transformers import (
    AutoModelForCTC,
    AutoProcessor,
    TrainingArguments,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from pipeline import PrepadError, ShardDataset
from pipeline.fields.prefixes import with_prefix
from pipeline.huggingface import ShardTrainer
from tests.fields.test_speech import noise
from tests.huggingface.test_trainers import ONE_PLAIN_STEP, QUIET
from tests.project import pretrained
from tests.tokenization.families import SLOW

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
NO_NOISE = {"apply_spec_augment": False, "layerdrop": 0.0}


def speech(project, corpora, name, count, change=str, **text):
    """Builds the shortest samples, or all in the slow tests, and returns their sounds and texts."""
    folder = corpora / "librispeech_samples"
    records = sorted(map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()), key=lambda r: r["duration"])
    records = [{"audio": str(folder / r["audio_filepath"]), "text": change(r["text"]), "locale": "en"} for r in records]
    fields = {"audio": {"type": "audio", "features": "pretrained", "name": name}}
    fields["text"] = {"type": "text", "tokenizer": pretrained(name)} | text
    project.build(project.write("m.jsonl", records[:count]), fields, batching={"batch_size": 3})
    return [soundfile.read(each["audio"])[0] for each in records[:count]], [each["text"] for each in records[:count]]


def training_loss(project, model):
    for module in model.modules():
        module.train = lambda mode=True, module=module: module  # no dropout
    return (
        ShardTrainer(model, TrainingArguments(**ONE_PLAIN_STEP, **QUIET), train_dataset=ShardDataset(project.dataset))
        .train()
        .training_loss
    )


@pytest.mark.parametrize("seconds", [0.01, 1.0, 29.985, 30])
@pytest.mark.parametrize("bins", [80, 128])
def test_whisper_s_features_are_its_extractor_s(project, seconds, bins):
    extractor, samples = WhisperFeatureExtractor(feature_size=bins), noise(project, "a.wav", round(16000 * seconds))
    extractor.save_pretrained("model")
    field = {"type": "audio", "features": "pretrained", "name": "model"}
    project.build(project.write("m.jsonl", [{"audio": "a.wav"}]), {"audio": field}, batching={"batch_size": 1})
    (frames,) = project.column("audio_features")
    assert len(frames) <= 100 * seconds + 4
    padded = np.pad(frames, ((0, 3000 - len(frames)), (0, 0)), "edge")
    np.testing.assert_allclose(padded.T, extractor(samples, sampling_rate=16000).input_features[0], atol=1e-4)


def test_whisper_transcribes_and_trains_as_through_its_processor(project, corpora, hub):
    hub(WHISPER)
    prefix, options = ["<|{locale}|>", "<|transcribe|>"], {"language": "en", "task": "transcribe"}
    model, processor = (
        WhisperForConditionalGeneration.from_pretrained(WHISPER),
        AutoProcessor.from_pretrained(WHISPER, **options),
    )
    sounds, texts = speech(project, corpora, WHISPER, 30 if SLOW else 3, prefix=prefix)
    for batch in project.loader():
        ours = processor.batch_decode(
            model.generate(**batch.arguments_for(model.generate), **options), skip_special_tokens=True
        )
        for row, text in zip(batch.row.tolist(), ours, strict=True):
            alone = model.generate(**processor(sounds[row], sampling_rate=16000, return_tensors="pt"), **options)
            assert text == processor.batch_decode(alone, skip_special_tokens=True)[0] and len(text) > 5
    sounds, texts = speech(project, corpora, WHISPER, 3, prefix=prefix)
    labels = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)[:, 1:]
    expected = model(**processor(sounds, sampling_rate=16000, return_tensors="pt"), labels=labels).loss.item()
    assert training_loss(project, model) == pytest.approx(expected, rel=1e-3)
    fbank = {"audio": {"type": "audio", "pad_to": 3000}}
    project.build("m.jsonl", fbank, batching={"batch_size": 3}, rename={"audio_features": "input_features"})
    with pytest.raises(PrepadError, match="features: pretrained"):
        next(iter(project.loader())).arguments_for(model)


def collated(processor, sounds):
    """As in fine-tuning: each sound is scaled by itself, and then padded."""
    alone = [{"input_values": processor(sound, sampling_rate=16000).input_values[0]} for sound in sounds]
    return processor.feature_extractor.pad(alone, return_tensors="pt")


def test_wav2vec2_transcribes_and_trains_as_through_its_processor(project, corpora, hub):
    hub(WHISPER)
    model, processor = AutoModelForCTC.from_pretrained(WAV2VEC2, **NO_NOISE), AutoProcessor.from_pretrained(WAV2VEC2)
    sounds, _ = speech(project, corpora, WAV2VEC2, 30 if SLOW else 3, str.upper)
    for batch in project.loader():
        theirs = collated(processor, [sounds[row] for row in batch.row])
        with torch.no_grad():
            ours, expected = (
                processor.batch_decode(model(**each).logits.argmax(2)) for each in (batch.arguments_for(model), theirs)
            )
        assert ours == expected and min(map(len, ours)) > 5
    sounds, texts = speech(project, corpora, WAV2VEC2, 3, str.upper)
    labels = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
    expected = model(**collated(processor, sounds), labels=labels).loss.item()
    assert training_loss(project, model) == pytest.approx(expected, rel=1e-3)


def test_another_extractor_is_refused(project):
    project.write("model/preprocessor_config.json", json.dumps({"feature_extractor_type": "ASTFeatureExtractor"}))
    with pytest.raises(PrepadError, match=r"(?s)ASTFeatureExtractor.*type: array"):
        project.build("m.jsonl", {"audio": {"type": "audio", "features": "pretrained", "name": "model"}})


@pytest.mark.parametrize(
    ("before", "after", "language_last", "expected"),
    [
        (["eng_Latn"], ["</s>"], False, (["X"], ["</s>"])),
        ([], ["</s>", "<unk>"], False, (["X"], ["</s>"])),
        (["en_XX"], ["</s>"], False, (["X"], ["</s>"])),
        ([], ["</s>", "en_XX"], True, ([], ["</s>", "X"])),
        (["[CLS]"], ["[SEP]"], False, (["[CLS]", "X"], ["[SEP]"])),
    ],
    ids=["NLLB", "NLLB's older file", "mBART-50", "mBART", "BERT"],
)
def test_a_prefix_stands_where_its_family_has_the_language(before, after, language_last, expected):
    assert with_prefix(before, after, ["X"], language_last=language_last, token_id=str) == expected
