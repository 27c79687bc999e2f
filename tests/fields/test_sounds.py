"""Whole sounds and right segments, from each layout in which speech corpora come."""

import gzip
import io
import json
import random

import av
import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from pyarrow import parquet

from pipeline import PrepadError
from pipeline.fields.audio import decoding
from pipeline.transforms import spec_augment
from tests.fields.test_speech import noise

WAVE = {"audio": {"type": "audio", "features": "waveform"}}
SPOKEN = WAVE | {"text": {"type": "text", "tokenizer": {"kind": "char"}}}
WIDE = {"max_frames": 10**6}


def waves(project, split="train"):
    return [np.ravel(each) for each in project.column("audio_features", split)]


def mp3(seconds, **options):
    """Loud and then silent, so that a variable bit rate misleads an estimate of its length."""
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 16000 * seconds)).astype(np.float32)
    samples[:, 8000:] = 0
    with av.open(file := io.BytesIO(), "w", "mp3", container_options=options) as container:
        stream = container.add_stream("libmp3lame", 16000, options={"abr": "1"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        frame.rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_an_mp3_is_read_to_its_end(project):
    files = {"plain.mp3": mp3(3), "no-header.mp3": mp3(3, write_xing="0"), "joined.mp3": mp3(3) + mp3(2)}
    project.build(
        project.write("m.jsonl", [{"audio": project.write(*file)} for file in files.items()]), WAVE, batching=WIDE
    )
    np.testing.assert_allclose(np.divide(project.column("audio_lengths"), 16000), [3, 3, 5], atol=0.25)


@pytest.mark.parametrize("kind", ["ogg", "mp3", "aiff", "nist", "rf64", "w64", "wav", "flac"])
def test_a_cut_off_file_is_refused(project, kind):
    soundfile.write(name := f"a.{kind}", np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 16000)
    project.build(project.write("m.jsonl", [{"audio": name}]), WAVE, batching=WIDE)
    content = (project.root / name).read_bytes()
    project.write(name, content[: len(content) * 7 // 10])
    with pytest.raises(PrepadError, match=f"line 1: {name} (is cut off|cannot be read)"):
        project.build()


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"offset": 0.25, "duration": 0.5}, {}),
        ({"start": 0.25, "duration": 0.5}, {}),
        ({"start": 0.25, "end": 0.75}, {}),
        ({"start": 4000, "stop": 12000}, {"time_unit": "samples"}),
        ({"from": 0.25, "to": 0.75}, {"offset": "from", "end": "to"}),
    ],
)
def test_each_way_to_give_a_segment(project, row, settings):
    samples = noise(project, "clips/a.wav", 16000)
    field = WAVE["audio"] | settings | {"root": "clips", "suffix": ".wav"}
    project.build(project.write("m.jsonl", [{"audio": "a"} | row]), {"audio": field}, batching=WIDE)
    assert np.array_equal(waves(project)[0], samples[4000:12000])


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"offset": 0.5, "duration": 8}, {}, "has no segment from 0.50 to 8.50 s"),
        ({"start": 0, "stop": 8000}, {}, "time_unit: samples"),
        ({"duration": 8}, {}, "lasts 1.00 s, but its row says 8.00 s"),
        ({"offset": 0.5}, {"offset": "ofset"}, "no column 'ofset'"),
        ({}, {"max_length": 100}, "(?s)over max_length 100.*overflow: drop"),
        ({}, {"pad_to": 100}, "over max_length 100"),
        ({}, {"max_length": 100, "overflow": "window"}, "transcript would stay whole"),
    ],
)
def test_a_sound_that_would_not_match_its_transcript_is_refused(project, row, settings, message):
    noise(project, "a.wav", 16000)
    project.write("m.jsonl", [{"audio": "a.wav", "text": "hi"} | row])
    with pytest.raises(PrepadError, match=message):
        project.build("m.jsonl", SPOKEN | {"audio": WAVE["audio"] | settings}, batching=WIDE)


def test_segments_of_an_mp3_are_cut_from_one_decoding(project, monkeypatch):
    decodings, decode = [], decoding._frames_by_ffmpeg
    monkeypatch.setattr(decoding, "_frames_by_ffmpeg", lambda file: decodings.append(1) or decode(file))
    rows = [{"audio": project.write("a.mp3", mp3(4)), "offset": n / 10, "duration": 0.1} for n in range(40)]
    project.build(project.write("m.jsonl", [*rows, {"audio": "a.mp3"}]), WAVE, batching=WIDE)
    *segments, whole = waves(project)
    assert len(decodings) == 2 and np.array_equal(np.concatenate(segments), whole[:64000])


def write_corpus(project, layout):
    """Two utterances of one recording. Returns what `init` is given, and their samples."""
    samples, texts = noise(project, "sound/r.flac", 16000), ["one a", "two b"]
    halves, supervisions = [samples[:8000], samples[8000:]], []
    recording = {
        "id": "r",
        "sources": [{"type": "file", "channels": [0], "source": "sound/r.flac"}],
        "sampling_rate": 16000,
    }
    for n, text in enumerate(texts):
        supervisions.append(
            {"id": f"u{n}", "recording_id": "r", "start": n / 2, "duration": 0.5, "channel": 0, "text": text}
        )
    if layout == "kaldi":
        project.write("c/train/wav.scp", "r sound/r.flac\n")
        project.write("c/train/text", "u0 one a\nu1\ttwo b\r\n")
        project.write("c/train/segments", "u1 r 0.5 -1\nu0 r 0 0.5\n")
        project.write("c/train/utt2spk", "u0 s\nu1 s\n")
        project.write("c/train/split2/1/wav.scp", "r sound/r.flac\n")
    elif layout == "lhotse cuts":
        cuts = [
            each | {"supervisions": [each | {"start": 0}], "recording": recording, "recording_id": None}
            for each in supervisions
        ]
        lines = (json.dumps({key: value for key, value in cut.items() if value is not None}) for cut in cuts)
        project.write("c/cuts_train.jsonl.gz", gzip.compress("\n".join(lines).encode()))
    elif layout == "lhotse":
        project.write("c/x_recordings_train.jsonl", [recording])
        project.write("c/x_supervisions_train.jsonl", supervisions)
    elif layout == "librispeech":
        project.write("c/train-clean-100/1/2/1-2.trans.txt", "1-2-0 one a\n1-2-1 two b\n")
        project.write("c/SPEAKERS.TXT", "notes")
    elif layout == "common voice":
        rows = [f"x{n}\t1-2-{n}.flac\t{text}\t2\t0\ten" for n, text in enumerate(texts)]
        project.write("c/train.tsv", ["client_id\tpath\tsentence\tup_votes\tdown_votes\tlocale", *rows])
        project.write("c/validated.tsv", ["client_id\tpath\tsentence\tup_votes\tdown_votes\tlocale", *rows])
    folder = project.root / ("c/train-clean-100/1/2" if layout == "librispeech" else "c/clips")
    folder.mkdir(parents=True, exist_ok=True)
    for n, half in enumerate(halves):
        soundfile.write(folder / f"1-2-{n}.flac", half, 16000)
    if layout == "parquet":
        sounds = [{"bytes": path.read_bytes(), "path": "elsewhere.flac"} for path in sorted(folder.iterdir())]
        parquet.write_table(pa.table({"audio": sounds, "text": texts}), "c/train.parquet")
    return halves, texts


@pytest.mark.parametrize("layout", ["kaldi", "lhotse", "lhotse cuts", "librispeech", "common voice", "parquet"])
def test_init_and_build_read_each_speech_layout(project, layout):
    halves, texts = write_corpus(project, layout)
    config = project.cli("init", "c", "--name", "data", "-o", "-")
    project.write("config.yaml", config.replace("type: audio", "type: audio, features: waveform"))
    project.build()
    (audio, text), splits = project.manifest["fields"], project.manifest["splits"]
    assert (audio, list(splits), project.texts(text)) == ("audio", ["train"], texts)
    assert np.array_equal(waves(project), halves) and project.cli("verify", "data", "--json")["ok"]


def test_a_command_in_wav_scp_is_refused_and_never_run(project):
    project.write("k/wav.scp", "u touch ran |\n")
    project.write("k/text", "u hi\n")
    with pytest.raises(PrepadError, match=r"k/text, line 1: wav\.scp has a command"):
        project.build("k", SPOKEN)
    assert not (project.root / "ran").exists()


@pytest.mark.parametrize("lazy", ["none", "process"])
def test_waveforms_are_stored_as_integers_only_where_that_loses_nothing(project, lazy):
    whole = noise(project, "a.wav", 900)
    soundfile.write("b.wav", fine := whole / 3, 16000, "FLOAT")
    for name, samples, dtype in (("a.wav", whole, "int16"), ("b.wav", fine, "float32")):
        project.build(project.write("m.jsonl", [{"audio": name}]), WAVE, batching=WIDE, lazy=lazy)
        assert project.manifest["splits"]["train"]["layout"]["arrays"][0]["dtype"] == dtype
        assert np.array_equal(waves(project)[0], samples)
        assert np.array_equal(project.loader().encode([{"audio": name}]).audio_features.flatten(), samples)
        np.testing.assert_allclose(project.manifest["fields"]["audio"]["mean"], samples.mean(), atol=1e-6)


def test_speeds_change_the_training_split_alone(project):
    soundfile.write("a.wav", np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000) / 2, 16000)
    project.write("m.jsonl", [{"audio": "a.wav", "text": "hi"}])
    fields = SPOKEN | {"audio": WAVE["audio"] | {"speeds": [0.9, 1, 1.1]}}
    project.build(fields=fields, splits={"train": "m.jsonl", "test": "m.jsonl"}, batching=WIDE)
    assert project.column("audio_lengths") == [17778, 16000, 14545] and project.texts() == ["hi"] * 3
    assert [round(np.abs(np.fft.rfft(each)).argmax() * 16000 / len(each)) for each in waves(project)] == [
        900,
        1000,
        1100,
    ]
    assert project.column("audio_lengths", "test") == [16000]


@pytest.fixture
def utterances(project):
    rng = random.Random(0)
    for number in range(6):
        noise(project, f"{number}.wav", rng.randint(4000, 30000))
    return project.write("m.jsonl", [{"audio": f"{number}.wav", "text": "a b"} for number in range(6)])


@pytest.mark.parametrize("normalize", ["global", "utterance"])
def test_normalised_features_keep_their_padding(project, utterances, normalize):
    project.build(utterances, {"audio": {"type": "audio"}}, batching=WIDE)
    raw = list(map(np.array, project.column("audio_features")))
    project.build(utterances, {"audio": {"type": "audio", "normalize": normalize, "pad_value": -7}}, batching=WIDE)
    for own, served in zip(raw, project.column("audio_features"), strict=True):
        basis = np.concatenate(raw) if normalize == "global" else own
        np.testing.assert_allclose(served, (own - basis.mean(0)) / basis.std(0), atol=2e-3)
    (batch,) = project.loader()
    assert (batch.audio_features[~batch.audio_mask] == -7).all() and project.cli("verify", "data", "--json")["ok"]
    np.testing.assert_allclose(
        project.loader().encode(["0.wav"]).audio_features[0], project.column("audio_features")[0]
    )


@pytest.mark.parametrize("time_major", [False, True])
def test_spec_augment_masks_within_each_row_and_repeats_itself(project, utterances, time_major):
    project.build(utterances, {"audio": {"type": "audio"}}, batching=WIDE)
    transform = spec_augment(frequency_masks=0, time_masks=2, time_share=0.3)
    (plain,), (first,), (again,) = (
        project.loader(time_major=time_major, transform=each) for each in (None, transform, transform)
    )
    changed = (plain.audio_features != first.audio_features).any(2)
    assert torch.equal(first.audio_features, again.audio_features) and not changed[~plain.audio_mask].any()
    counts = changed.sum(0 if time_major else 1)
    assert (counts > 0).all() and (counts <= 0.6 * plain.audio_lengths).all()
    (banded,) = project.loader(transform=spec_augment(time_masks=0))
    assert 0 < (banded.audio_features[0] == banded.audio_features[0, 0]).all(0).sum() <= 54


def test_the_report_pictures_features_beside_their_transcripts(project, utterances):
    project.build(utterances, SPOKEN | {"audio": {"type": "audio"}}, batching=WIDE)
    project.cli("report", "data", "-o", "page.html")
    sample = (project.root / "page.html").read_text().partition('class="sample"')[2]
    assert "data:image/png" in sample and "a b" in sample
