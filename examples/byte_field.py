"""A field type of your own: text as UTF-8 bytes, as ByT5 takes it. From the project's root:

prepad build examples/byte_field.yaml
prepad show bytes
"""

import numpy as np

from pipeline.fields import BadValue, Encoded, Ragged, SequenceField, Shown, each_value


def utf8(value):
    if not isinstance(value, str):
        raise BadValue("should hold text.\nPoint `column` at a string.")
    return np.frombuffer(value.encode(errors="replace"), np.uint8)


class Bytes(SequenceField):
    """Serves `f_ids`, `f_mask` and `f_lengths`. Limits, windows and padding come with `SequenceField`."""

    class Settings(SequenceField.Settings):
        reserved: int = 3  # ids below the first byte's, for pad, eos and unk

    learns = True

    def check(self):
        yield from super().check()
        if self.settings.reserved < 1:
            yield ".reserved", "id 0 is the padding, so reserve at least one."

    def outputs(self):
        return self.sequence(f"{self.name}_ids", "int32")

    def encode(self, rows, done):
        encoded, column, nothing = Encoded(), self.columns[0], np.zeros(0, np.uint8)
        texts = each_value(rows.columns[column], column, encoded, self.settings.optional, utf8, nothing)
        content = Ragged.from_arrays(texts)
        ids = content.with_values(content.values.astype(np.int32) + self.settings.reserved)
        encoded.arrays[f"{self.name}_ids"] = self.fit(ids, encoded).apply(ids)
        return encoded

    def sums(self, arrays, tail):
        return np.bincount(arrays[f"{self.name}_ids"].values - self.settings.reserved, minlength=256)

    def finish(self, info, learned):
        info.learned = {"distinct_bytes": int(np.count_nonzero(learned.sums))}

    def show(self, example):
        mask, data, heading = self.shown_mask(example)
        ids = example.arrays[f"{self.name}_ids"][mask].astype(int) - self.settings.reserved
        text = bytes(ids.tolist()).decode(errors="replace")
        return Shown(data | {"text": text}, [f"{heading} {text}"])
