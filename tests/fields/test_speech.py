import json
import shutil

import kaldi_native_fbank as kaldi
import numpy as np
import pytest
import soundfile
import torch

from pipeline import PrepadError

AUDIO = {"type": "audio", "column": "audio_filepath"}
WIDE = {"max_frames": 100_000}


def kaldi_fbank(samples, rate=16000, bins=80):
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = 0, rate, bins
    online = kaldi.OnlineFbank(options)
    online.accept_waveform(rate, (samples * 32768).tolist())
    online.input_finished()
    return np.array([online.get_frame(frame) for frame in range(online.num_frames_ready)])


def noise(project, name, count, rate=16000, channels=1):
    (project.root / name).parent.mkdir(exist_ok=True)
    soundfile.write(name, np.random.default_rng(count).uniform(-0.3, 0.4, (count, channels)), rate)
    return soundfile.read(name, dtype="float32")[0]


def test_librispeech_features_match_kaldi(project, corpora):
    manifest = corpora / "librispeech_samples" / "manifest.jsonl"
    project.build(
        manifest,
        {"audio": AUDIO, "text": {"type": "text", "tokenizer": {"kind": "char"}}},
        batching={"max_frames": 6000},
        threads=2,
    )
    records = [json.loads(line) for line in manifest.read_text().splitlines()]
    expected = [kaldi_fbank(soundfile.read(manifest.parent / record["audio_filepath"])[0]) for record in records]
    stored = project.column("audio_features")
    assert len(stored) == 30 and list(map(len, stored)) == list(map(len, expected))
    frames = np.concatenate(expected)
    errors = np.abs(np.concatenate(stored) - frames)
    assert errors.max() < 0.05 and errors.mean() < 1e-4 and np.quantile(errors, 0.999) < 2e-3
    assert project.texts() == [record["text"] for record in records]
    np.testing.assert_allclose(project.manifest["fields"]["audio"]["mean"], frames.mean(0, np.float64), atol=1e-3)
    np.testing.assert_allclose(project.manifest["fields"]["audio"]["variance"], frames.var(0, np.float64), atol=1e-3)


@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_other_rates_and_float16_and_a_duration_that_is_turned_off(project, shard_format):
    samples = noise(project, "clips/a.wav", 4000, 8000)
    project.write("clips/list.csv", "file_path,text,duration\na.wav,hi,99\n")
    field = {"type": "audio", "column": "file_path", "sample_rate": 8000, "mel_bins": 40, "dtype": "float16"}
    field["duration"] = None
    project.build("clips/list.csv", {"audio": field}, shards={"format": shard_format})
    (batch,) = project.loader()
    assert batch.audio_features.dtype == torch.float16
    np.testing.assert_allclose(batch.audio_features[0], kaldi_fbank(samples, 8000, 40), atol=0.02)


def test_segments_channels_and_resampling(project):
    stereo = noise(project, "a.flac", 16000, channels=2)
    soundfile.write("b.wav", np.sin(2 * np.pi * 440 * np.arange(44100) / 44100) / 2, 44100)
    project.write(
        "m.jsonl", [{"audio_filepath": "a.flac", "offset": 0.25, "duration": 0.5}, {"audio_filepath": "b.wav"}]
    )
    project.build("m.jsonl", {"audio": AUDIO | {"features": "waveform"}}, batching=WIDE)
    segment, tone = map(np.ravel, project.column("audio_features"))
    np.testing.assert_allclose(segment, stereo[4000:12000].mean(1), atol=1e-6)
    np.testing.assert_allclose(
        tone[200:-200], np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)[200:-200] / 2, atol=1e-3
    )


@pytest.mark.parametrize("fault", ["missing", "garbage", "cut.wav", "cut.flac"])
def test_a_missing_or_corrupt_file_is_a_bad_row(project, fault):
    noise(project, "good.wav", 2000)
    if fault.startswith("cut"):
        noise(project, fault, 20000)
        project.write(fault, (project.root / fault).read_bytes()[:9000])
    project.write("garbage", "not sound")
    project.write("m.jsonl", [{"audio_filepath": name} for name in ("good.wav", fault)])
    with pytest.raises(PrepadError, match=rf"m\.jsonl, line 2: {fault}"):
        project.build("m.jsonl", {"audio": AUDIO})
    project.build("m.jsonl", {"audio": AUDIO}, on_bad_row="skip")
    assert [line for line, _ in project.rejects()] == [2]
    noise(project, "fixed.wav", 3000)
    shutil.copy("fixed.wav", fault)
    project.build()
    assert project.column("audio_lengths") == [11, 17]


def test_work_is_cut_by_the_audio_and_only_a_changed_file_s_part_is_redone(project, monkeypatch):
    monkeypatch.setattr("pipeline.stages.listings.LINKED_BYTES", 20_000)
    sounds = [noise(project, f"c/{number}.wav", 2000 + 160 * number) for number in range(20)]
    project.write("c/m.jsonl", [*({"audio_filepath": f"{number}.wav"} for number in range(20)), "{"])
    assert project.build("c/m.jsonl", {"audio": AUDIO}, on_bad_row="skip").count("tokens") > 4
    assert project.column("audio_lengths") == list(range(11, 31)) and [line for line, _ in project.rejects()] == [21]
    soundfile.write("c/7.wav", sounds[7][::-1], 16000)
    assert project.build().count("tokens") == 1
    shutil.move("c", "moved")
    assert project.build("moved/m.jsonl", {"audio": AUDIO}, on_bad_row="skip") == ["published"]


def test_a_ctc_target_that_cannot_fit_is_left_out(project):
    np.save("x.npy", np.ones((8, 3)))
    project.write("m.csv", "x,text\nx.npy,a a\nx.npy,a b\nx.npy,b\n")
    target = {"type": "text", "tokenizer": {"kind": "word", "blank": True}, "ctc": {"input": "x", "subsampling": 4}}
    project.build("m.csv", {"x": {"type": "array"}, "text": target})
    assert project.texts() == ["a b", "b"] and project.manifest["fields"]["text"]["vocabulary"]["blank_id"] == 4
    assert project.rejects() == [(2, "text needs 3 CTC steps, but its input has 2 after subsampling")]


def test_arrays_are_windowed_checked_and_never_unpickled(project):
    features = np.arange(10.0).reshape(5, 2)
    for name, array in {
        "a": features,
        "wide": np.ones((2, 3)),
        "nan": features * np.nan,
        "object": np.array([{}]),
    }.items():
        np.save(name, array)
    project.write("m.csv", "x\na.npy\nwide.npy\nnan.npy\nobject.npy\na.npy\n")
    project.build("m.csv", {"x": {"type": "array", "max_length": 3, "overflow": "window"}}, on_bad_row="skip")
    assert project.column("x_features") == [features[:3].tolist(), features[3:].tolist()] * 2
    assert [line for line, _ in project.rejects()] == [3, 4, 5]
