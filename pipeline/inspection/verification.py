"""`prepad verify`: damaged files, faults in the batches, and what is sound but suspect."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.errors import DatasetError, PrepadError
from pipeline.files import file_problem
from pipeline.inspection.audit import SplitAudit, audit_split
from pipeline.inspection.retokenizing import compare_with_reference
from pipeline.loading.folders import LocalFolder, RemoteFolder
from pipeline.loading.stored_split import StoredSplit
from pipeline.stages.overlaps import overlap_note
from pipeline.storage.artifacts import RECEIPT, Artifacts
from pipeline.storage.manifest import Manifest

HIGH_UNK_RATE = 0.05
HIGH_TRUNCATION_RATE = 0.05


@dataclass
class Findings:
    faults: list[str]
    warnings: list[str]
    checked: list[str]  # how many rows were tokenized again, or why none were


def damaged_files(folder: LocalFolder, manifest: Manifest) -> list[str]:
    if isinstance(folder, RemoteFolder):
        faults = []
        for file in manifest.files():
            try:
                folder.path(file)
            except DatasetError as error:
                faults.append(str(error).split("\n")[0])
        return faults
    artifacts = Artifacts(folder.home)
    found = [file_problem(folder.home, file, read=True) for file in manifest.files()]
    found += [artifacts.problem(made, read=True) for made in first_use_shards(folder, manifest)]
    if (folder.home / "published" / manifest.key / RECEIPT).exists() and not any(found):
        found.append(artifacts.problem(f"published/{manifest.key}"))  # It has the manifest's own checksum.
    return list(filter(None, found))


def first_use_shards(folder: LocalFolder, manifest: Manifest) -> list[str]:
    receipts = folder.home.glob(f"shards/*-*/{RECEIPT}") if manifest.lazy != "none" else ()
    return [f"shards/{receipt.parent.name}" for receipt in receipts]


def verify(folder: LocalFolder, *, all_rows: bool = False) -> Findings:
    manifest = folder.manifest()
    findings = Findings(damaged_files(folder, manifest), [], [])
    if findings.faults:
        return findings
    names, training = manifest.split_names, manifest.training_split
    audits, splits = {}, {}
    for name in names:
        try:
            splits[name] = stored = StoredSplit(folder, name, manifest)
            audits[name] = audit = audit_split(stored, fingerprint=len(names) > 1)
        except PrepadError as error:
            findings.faults.append(str(error).split("\n")[0])
            continue
        findings.faults += audit.faults
        findings.warnings += _high_rates(stored, audit)
        if not audit.faults and (comparison := compare_with_reference(folder, stored, all_rows=all_rows)):
            (findings.faults if comparison.is_fault else findings.checked).append(f"{name}: {comparison.text}")
    for name, audit in audits.items():
        if name != training and audit.fingerprints and training in audits and splits[training].is_training:
            findings.warnings += _leaks(splits[name], audit, np.concatenate(audits[training].fingerprints))
    return findings


def _high_rates(stored: StoredSplit, audit: SplitAudit) -> Iterator[str]:
    split = stored.split
    for name, count in audit.unknown.items():
        if (rate := count / max(split.statistics[name].tokens, 1)) > HIGH_UNK_RATE:
            yield f"{stored.name}: {rate:.1%} of the tokens of {name} are unk. A subword tokenizer would know them."
    if (rate := split.rows_truncated / split.rows_kept) > HIGH_TRUNCATION_RATE:
        yield f"{stored.name}: {rate:.1%} of the rows are truncated. Raise max_length, or set overflow: window."


def _leaks(stored: StoredSplit, audit: SplitAudit, training: np.ndarray) -> Iterator[str]:
    rows = np.concatenate(audit.rows)[np.isin(np.concatenate(audit.fingerprints), training)]
    if len(rows):
        file, line = stored.origins([rows.min()])[0] or ("", 0)
        yield overlap_note(stored.name, stored.manifest.training_split, len(rows), file, line)
