"""A time counts only if both systems made the same thing."""

import json

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from pipeline import ShardLoader
from pipeline.loading.folders import open_folder
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged, join_rows


def ours(dataset, key, mask):
    blocks, rows = [], []
    for batch in ShardLoader(dataset, shuffle=False):
        flags = batch[mask]
        blocks.append(Ragged.from_lengths(batch[key][flags].numpy().astype(np.int32), flags.flatten(1).sum(1).numpy()))
        rows.append(batch.row.numpy())
    return Ragged.concat(blocks).take(np.argsort(np.concatenate(rows)))


def saved_column(folder, name, dtype=np.int32):
    blocks = []
    for path in sorted(folder.glob("dataset/*.arrow")):
        for batch in pa.ipc.open_stream(pa.memory_map(str(path))):
            values, levels = batch[name], []
            while hasattr(values, "value_lengths"):
                levels.append(values.value_lengths().to_numpy())
                values = values.flatten()
            lengths = levels[0] if len(levels) == 1 else Ragged.from_lengths(levels[1], levels[0]).row_sums()
            blocks.append(Ragged.from_lengths(values.to_numpy().astype(dtype), lengths))
    return Ragged.concat(blocks)


def assert_same(first, second):
    assert np.array_equal(first.offsets, second.offsets) and np.array_equal(first.values, second.values), (
        "outputs differ"
    )


def _assert_the_peer_is_wrong(dataset, own, theirs):
    """gigatoken alone is wrong on a few rare characters. Then `tokenizers` decides."""
    manifest = ShardLoader(dataset).manifest
    reference = Tokenizer.from_file(str(dataset / manifest.fields["text"].vocabulary.files[0].path))
    with open(manifest.splits["train"].sources[0], "rb") as lines:
        for row, line in enumerate(lines):
            if not np.array_equal(own[row], theirs[row]):
                expected = reference.encode(json.loads(line)["text"]).ids[
                    : manifest.config["fields"]["text"]["max_length"]
                ]
                assert own[row].tolist() == expected, "outputs differ"


def same_ids(dataset, folder):
    own, theirs = ours(dataset, "text_ids", "text_mask"), saved_column(folder, "input_ids")
    assert len(own) == len(theirs), "outputs differ"
    if not (np.array_equal(own.offsets, theirs.offsets) and np.array_equal(own.values, theirs.values)):
        _assert_the_peer_is_wrong(dataset, own, theirs)
    if "text_type_ids" in (keys := next(iter(ShardLoader(dataset)))):
        assert_same(ours(dataset, "text_type_ids", "text_mask"), saved_column(folder, "token_type_ids"))
    if "tags" in keys:
        assert_same(ours(dataset, "tags", "text_mask"), saved_column(folder, "labels"))


def same_stream(dataset, folder):
    """The packed rows hold the peer's documents in order, each closed by eos. The peer does not pack them."""
    loader, theirs = ShardLoader(dataset, shuffle=False), saved_column(folder, "input_ids")
    eos = loader.manifest.fields["text"].vocabulary.eos_id
    is_closed = theirs.values[theirs.offsets[1:] - 1] == eos
    theirs = join_rows(theirs, Ragged.from_lengths(np.full((~is_closed).sum(), eos, np.int32), ~is_closed))
    stored = StoredSplit(open_folder(dataset), "train")
    segments = stored.plan.packs.take(stored.plan.members.values.astype(np.int64)).values.astype(np.int64)
    served = np.concatenate([batch.text_ids[batch.text_mask].numpy().astype(np.int32) for batch in loader])
    in_order = Ragged.from_lengths(served, segments[:, 2]).take(np.lexsort((segments[:, 1], segments[:, 0])))
    assert np.array_equal(in_order.values, theirs.values), "outputs differ"


def same_as_datatrove(dataset, folder):
    files = sorted(folder.glob("tokens/*.ds"))
    ends = [np.fromfile(f"{path}.index", np.uint64).astype(np.int64) for path in files]
    theirs = Ragged.concat(
        [Ragged(np.fromfile(path, np.uint16), np.append(0, own)) for path, own in zip(files, ends, strict=True)]
    )
    assert_same(
        ours(dataset, "text_ids", "text_mask"),
        theirs.slices(np.arange(len(theirs)), 0, np.minimum(theirs.lengths - 1, 512)),
    )


def same_conversations(dataset, folder):
    def as_set(ragged):
        return sorted(ragged[row].tobytes() for row in range(len(ragged)))

    segments = [
        Ragged(batch.text_ids[batch.text_mask].numpy().astype(np.int32), batch.cu_seqlens.numpy())
        for batch in ShardLoader(dataset)
    ]
    theirs = Ragged.from_lengths(saved_column(folder, "input_ids").values, saved_column(folder, "seq_lengths").values)
    # A truncated conversation whose prompt fills the row is left out by prepad, and kept by TRL.
    ours_set, theirs_set = as_set(Ragged.concat(segments)), as_set(theirs)
    left_out = ShardLoader(dataset).manifest.splits["train"].rows_left_out
    assert set(ours_set) <= set(theirs_set) and len(ours_set) + left_out == len(theirs_set), "outputs differ"


def same_pairs(dataset, folder):
    for side in ("chosen", "rejected"):
        theirs = join_rows(saved_column(folder, "prompt_ids"), saved_column(folder, f"{side}_ids"))
        assert_same(ours(dataset, f"{side}_ids", f"{side}_mask"), theirs)


def same_spans(dataset, folder):
    assert_same(ours(dataset, "text_ids", "text_mask"), saved_column(folder, "input_ids"))
    theirs = pa.concat_tables(
        pa.ipc.open_stream(str(path)).read_all() for path in sorted(folder.glob("dataset/*.arrow"))
    )
    for batch in ShardLoader(dataset):
        for key in ("start", "end"):
            assert batch[f"answer_{key}"].tolist() == theirs[f"{key}_positions"].take(batch.row.numpy()).to_pylist(), (
                "spans differ"
            )


def same_whisper_features(dataset, folder):
    theirs = saved_column(folder, "input_features", np.float32)
    for batch in ShardLoader(dataset):
        own = batch.audio_features[0][batch.audio_mask[0]].numpy()
        padded = np.pad(own, ((0, 3000 - len(own)), (0, 0)), "edge").T.ravel()
        assert np.abs(padded - theirs[int(batch.row[0])]).max() < 1e-3, "features differ"


def same_lengths(dataset, folder):
    """The two resamplers differ, so at other speeds only the numbers of frames are compared."""
    from lhotse import CutSet

    theirs = sorted(cut.num_frames for cut in CutSet.from_file(folder / "cuts.jsonl"))
    own = np.sort(np.concatenate([batch.audio_lengths for batch in ShardLoader(dataset)]))
    assert np.abs(own - theirs).max() <= 3, "lengths differ"


def same_features(dataset, folder):
    """Lhotse stores only centred frames, so values are compared with its extractor on Kaldi's frames. It leaves samples
    in -1..1, where Kaldi has 16-bit integers: a constant apart, above its floor."""
    from lhotse import CutSet, Fbank, FbankConfig

    cuts = {cut.id: cut for cut in CutSet.from_file(folder / "cuts.jsonl")}
    extractor = Fbank(FbankConfig(snip_edges=True, high_freq=0))
    for batch in ShardLoader(dataset):
        stored = [cuts[str(row)] for row in batch.row.tolist()]
        assert np.abs([cut.num_frames for cut in stored] - batch.audio_lengths.numpy()).max() <= 2, "lengths differ"
        theirs = extractor.extract(stored[0].load_audio(), 16000)
        errors = np.abs(batch.audio_features[0][batch.audio_mask[0]].numpy() - 2 * np.log(32768) - theirs)
        assert errors[theirs > -15].mean() < 1e-3, "features differ"
