import copy
import json
import os
import resource
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from pipeline import MixedLoader, PrepadError, ShardDataset, ShardLoader
from pipeline.loading import delivery, order, transfer
from tests.project import as_lists, sentences

FIELDS = {"text": {"type": "text", "labels": "causal"}, "y": {"type": "label"}}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def build(project, count=300, **settings):
    project.write("a.jsonl", [{"text": text, "y": row % 3} for row, text in enumerate(sentences(count, longest=8))])
    project.build("a.jsonl", FIELDS, **{"batching": {"max_frames": 64}, "shards": {"size_mb": 0.001}} | settings)
    return project


def rows(batches):
    return [row for batch in batches for row in batch.row.tolist() if row >= 0]


def all_ranks(project, world_size, state=None, **options):
    loaders = [project.loader(rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


@pytest.fixture(params=["direct", "staged"])
def either_transfer(request, monkeypatch):
    """The staged path is CUDA's, less the pinning and the stream. It also sends batches ahead."""
    if request.param == "staged":
        monkeypatch.setattr(delivery, "transfer_to", transfer.StagedTransfer)


def test_the_order_is_a_function_of_seed_and_epoch_and_plain_loops_move_on(project):
    loader = build(project).loader()
    first, second = rows(loader), rows(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(300)) and len(list(loader)) == len(loader)
    loader.set_epoch(1)
    assert rows(loader) == second != rows(project.loader(seed=1))
    assert rows(project.loader()) == first
    widths = [batch.text_ids.shape[1] for batch in project.loader(shuffle=False)]
    assert widths == sorted(widths, reverse=True)


def test_batches_of_sorted_classes_mix_them(project):
    project.write("a.csv", "text,y\n" + "a b,pos\n" * 50 + "a b,neg\n" * 50)
    project.build("a.csv", FIELDS, batching={"max_frames": 40})
    assert all(set(batch.y.tolist()) == {0, 1} for batch in project.loader())


@pytest.mark.parametrize("options", [{}, {"preload": True}, {"regroup": True}])
@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_a_batch_is_the_caller_s_own(project, either_transfer, shard_format, options):
    loader = build(project, shards={"format": shard_format}).loader(**options)
    kept = list(loader)
    expected = as_lists(kept)
    for number, batch in enumerate(kept):
        assert as_lists([batch]) == [expected[number]]
        assert {tensor.dtype for tensor in batch.values()} == {torch.int64, torch.bool}
        for tensor in batch.values():
            tensor.zero_()
    loader.set_epoch(0)
    assert as_lists(loader) == expected


@pytest.mark.parametrize(("batches", "world_size"), [(5, 2), (1, 4), (12, 4), (67, 3)])
@pytest.mark.parametrize("options", [{"shuffle": False}, {}, {"regroup": True}])
def test_ranks_take_equal_steps_and_count_each_row_once(project, batches, world_size, options):
    loaders = all_ranks(build(project, 3 * batches, batching={"batch_size": 3}), world_size, **options)
    steps = list(zip(*loaders, strict=True))
    assert len(steps) == len(loaders[0]) == -(-batches // world_size)
    assert sorted(rows(batch for step in steps for batch in step)) == list(range(3 * batches))
    for step in steps:
        assert {batch.step_totals for batch in step} == {
            (sum(map(len, step)), sum(int((b.labels != -100).sum()) for b in step))
        }
        assert all(batch.is_filler == (batch.y == -100).all() == (len(batch) == 0) for batch in step)
        assert all(batch.example_weights.sum() == len(batch) for batch in step)


def test_the_step_s_token_total_weighs_ranks_right(project):
    project.build(project.write("a.txt", ["a " * 2, "a " * 10]), {"text": FIELDS["text"]}, batching={"batch_size": 1})
    step = [next(iter(loader)) for loader in all_ranks(project, 2)]
    sums = [{1: 4.0, 9: 1.0}[count] * count for count in (int((batch.labels != -100).sum()) for batch in step)]
    assert sum(loss / batch.step_totals.tokens for loss, batch in zip(sums, step, strict=True)) == pytest.approx(1.3)


def test_batches_of_one_step_cost_about_the_same_and_steps_come_in_no_order():
    costs = np.random.default_rng(0).uniform(1, 100, 4000)
    steps = costs[order.deal(np.arange(4000), 8, 1, order.Sizes(costs, costs))]
    assert (steps.max(1) - steps.mean(1)).mean() < 3
    assert abs(np.corrcoef(steps[:-1, 0], steps[1:, 0])[0, 1]) < 0.15


def test_two_steps_on_two_ranks_resume_on_four(project):
    loaders = all_ranks(build(project, 12, batching={"batch_size": 1}), 2)
    seen = rows(batch for loader in loaders for batch in islice(loader, 2))
    assert loaders[0].state_dict() == loaders[1].state_dict()
    rest = [rows(loader) for loader in all_ranks(project, 4, loaders[0].state_dict())]
    assert len(all_ranks(project, 1, loaders[0].state_dict())[0]) == 12
    assert list(map(len, rest)) == [2] * 4 and sorted(seen + [row for own in rest for row in own]) == list(range(12))


@pytest.mark.parametrize("seed", range(6))
def test_any_chain_of_world_sizes_sees_each_row_once(project, seed):
    build(project)
    rng, state, seen = np.random.default_rng(seed), None, []
    for steps in (2, 1, 0, 2, None):
        loaders = all_ranks(
            project, int(rng.integers(1, 5)), state, seed=seed if state is None else 99, regroup=seed % 2 == 0
        )
        seen += rows(batch for loader in loaders for batch in islice(loader, steps))
        state = loaders[0].state_dict()
    assert sorted(seen) == list(range(300))


@pytest.mark.parametrize("set_epoch", [False, True])
@pytest.mark.parametrize("delivered", [0, 3, "all"])
def test_resume_goes_on_at_the_next_batch_not_delivered(project, either_transfer, delivered, set_epoch):
    unbroken, broken, resumed = (build(project).loader() for _ in range(3))
    expected = as_lists(unbroken) + as_lists(unbroken)
    served = as_lists(islice(broken, len(broken) if delivered == "all" else delivered))
    resumed.load_state_dict(broken.state_dict())
    for epoch in range(resumed.epoch, 2):
        if set_epoch:
            resumed.set_epoch(epoch)
        served += as_lists(resumed)
    assert served == expected


def test_a_state_saved_between_epochs_starts_the_next_and_fits_no_other_dataset(project):
    loader, resumed = build(project).loader(), project.loader()
    list(loader)
    state = loader.state_dict()
    resumed.load_state_dict(state)
    assert resumed.epoch == 1 and rows(resumed) == rows(loader)
    with pytest.raises(PrepadError, match="This state is not of"):
        build(project, 301).loader().load_state_dict(state)


def test_regroup_deals_rows_afresh_among_batches_of_one_shape(project):
    frozen, loader = list(build(project).loader()), project.loader(regroup=True)
    ids = project.column("text_ids")
    epochs = [list(loader), list(loader)]
    groups = [{frozenset(batch.row.tolist()) for batch in epoch} for epoch in (frozen, *epochs)]
    assert len(groups[0] & groups[1]) < len(frozen) / 2 > len(groups[1] & groups[2])
    for epoch in epochs:
        assert sorted(rows(epoch)) == list(range(300))
        assert Counter(batch.text_ids.shape for batch in epoch) == Counter(batch.text_ids.shape for batch in frozen)
        for batch in epoch:
            assert [each[mask].tolist() for each, mask in zip(batch.text_ids, batch.text_mask, strict=True)] == [
                ids[row] for row in batch.row
            ]
            assert torch.equal(batch.y, batch.row % 3)


def test_time_major_and_rename(project, either_transfer):
    build(project, rename={"text_mask": "attention_mask"})
    for plain, turned in zip(project.loader(), project.loader(time_major=True), strict=True):
        for key in ("text_ids", "attention_mask", "labels"):
            assert torch.equal(turned[key], plain[key].T) and turned[key].is_contiguous()
        assert torch.equal(turned.y, plain.y) and "text_mask" not in turned


def test_a_preloaded_dataset_needs_its_files_no_more(project):
    expected, loader = as_lists(build(project).loader()), project.loader(preload=True)
    for path in project.dataset.glob("shards/*/*.arrow"):
        os.truncate(path, 0)
    assert as_lists(loader) == expected


def test_largest_batches_lead_by_each_measure_and_leave_the_epoch_alone(project):
    loader = build(project).loader()
    largest, batches = list(loader.largest_batches()), list(loader)
    for measure in (torch.numel, len, lambda ids: ids.shape[1], lambda ids: ids.numel() * ids.shape[1]):
        assert max(measure(batch.text_ids) for batch in largest) == max(measure(batch.text_ids) for batch in batches)
    assert len(largest) <= 4 and rows(batches) == rows(project.loader())


def test_a_batch_acts_as_a_mapping_of_tensors(project):
    batch = next(iter(build(project).loader()))
    assert dict(batch).keys() == (lambda **tensors: tensors)(**batch).keys() == batch.keys() and "y" in batch
    assert (
        len(batch) == len(batch.y) and batch["y"] is batch.y and as_lists([copy.deepcopy(batch)]) == as_lists([batch])
    )
    assert batch.to("meta", torch.float16).y.dtype == torch.int64 and batch.to(device="meta").y.is_meta
    assert next(iter(project.loader(device="meta"))).text_ids.is_meta
    with pytest.raises(AttributeError, match=r"which has: .*text_ids"):
        _ = batch.ids
    with pytest.raises(PrepadError, match="Did you mean 'train'"):
        project.loader("trian")


def test_a_mix_follows_its_weights_and_resumes(project):
    shutil.copytree(build(project, 40).dataset, "small")
    build(project)

    def mix():
        return MixedLoader(
            {"large": project.loader(), "small": ShardLoader("small")},
            {"large": 3, "small": 1},
            steps=40,
            unlike_ids=True,
        )

    unbroken, broken, resumed = mix(), mix(), mix()
    batches = [*unbroken, *unbroken]
    assert Counter(batch.drawn_from for batch in batches) == {"large": 60, "small": 20}
    assert sorted(rows(batch for batch in batches if batch.drawn_from == "small")[:40]) == list(range(40))
    head = list(islice(broken, 17))
    resumed.load_state_dict(broken.state_dict())
    assert as_lists([*head, *resumed, *resumed]) == as_lists(batches)


@pytest.mark.filterwarnings("ignore:.*(pin_memory|fork)")
@pytest.mark.parametrize(("context", "lazy", "cache"), [("fork", "process", "processed"), ("spawn", "all", "none")])
def test_shard_dataset_in_a_dataloader_with_workers(project, context, lazy, cache):
    dataset = ShardDataset(build(project, lazy=lazy, cache=cache).dataset, regroup=True)
    workers = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2,
        multiprocessing_context=context,
        pin_memory=True,
        persistent_workers=True,
    )
    loader = project.loader(regroup=True)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert as_lists(workers) == as_lists(loader)


@pytest.mark.parametrize("shard_format", ["arrow", "pt"])
def test_thousands_of_shards_hold_no_descriptors(project, shard_format):
    build(project, 2000, batching={"batch_size": 1}, shards={"size_mb": 1e-6, "format": shard_format})
    assert len(project.manifest["splits"]["train"]["shards"]) == 2000
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(rows(project.loader())) == 2000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@needs_cuda
@pytest.mark.parametrize(
    "options", [{}, {"preload": True}, {"time_major": True}, {"regroup": True, "rank": 1, "world_size": 7}]
)
def test_cuda_batches_equal_cpu_batches_while_the_device_is_busy(project, options):
    loader, busy, kept = build(project).loader(device="cuda", **options), torch.randn(4096, 4096, device="cuda"), []
    for batch in loader:
        busy = (busy @ busy).tanh()
        kept.append(batch)
    assert all(tensor.is_cuda for tensor in kept[0].values())
    assert as_lists(kept) == as_lists(project.loader(**options))


@needs_cuda
def test_a_dataloader_pins_batches(project):
    batch = next(iter(DataLoader(ShardDataset(build(project).dataset), batch_size=None, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in batch.values())


def test_the_manifest_reads_by_key_all_the_way_down_and_bad_arguments_are_explained(project):
    project.build(project.write("train.txt", ["a b"]))
    manifest = project.loader().manifest
    assert manifest["splits"]["train"]["shards"][0]["path"] == project.manifest["splits"]["train"]["shards"][0]["path"]
    assert manifest["fields"]["text"]["vocabulary"]["size"] == 6
    for name, value in (("device", "gpu"), ("seed", None)):
        with pytest.raises(PrepadError, match=name):
            project.loader(**{name: value})


@needs_cuda
def test_packed_examples_stay_apart_under_a_flash_attention_kernel(project):
    from torch.nn.attention.varlen import varlen_attn
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

    def flash(module, query, key, value, mask, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **_):
        tensors = (each[0].transpose(0, 1).contiguous() for each in (query, key, value))
        bounds = cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k
        return varlen_attn(*tensors, *bounds, window_size=(-1, 0))[None], None

    project.build(project.write("a.txt", sentences(40)), batching={"pack": {"length": 64}, "max_frames": 256})
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=200, initializer_range=0.1, **sizes)).to("cuda", torch.float16)
    batch = next(iter(project.loader(device="cuda")))
    examples = batch.text_ids[batch.text_mask].tensor_split(batch.cu_seqlens[1:-1].tolist())
    expected = torch.cat([model(ids[None]).logits[0] for ids in examples])
    AttentionInterface.register("flash_by_torch", flash)
    model.config._attn_implementation = "flash_by_torch"
    assert len(examples) > len(batch.text_ids)
    torch.testing.assert_close(model(**batch.arguments_for(model)).logits[0], expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 4), (4, 1), (2, 2), (4, 4)])
def test_a_step_spans_the_lengths_while_its_ranks_cost_the_same(world_size, accumulate):
    rng = np.random.default_rng(0)
    sizes = order.Sizes(rng.uniform(90, 130, 4096), rng.permutation(4096))
    table = order.deal(rng.permutation(4096), world_size, accumulate, sizes)
    assert sorted(table.ravel()) == list(range(4096))
    assert (sizes.costs[table].max(1) / sizes.costs[table].mean(1)).mean() < 1.04
    means = sizes.lengths[table].reshape(-1, world_size * accumulate).mean(1)
    assert means.std() < 0.6 * sizes.lengths.std() / np.sqrt(world_size * accumulate)  # as random steps would have it


@pytest.mark.parametrize("seed", range(8))
def test_steps_of_several_batches_count_each_row_once_through_any_resume(project, seed):
    build(project)
    rng, state, seen = np.random.default_rng(seed), None, []
    for steps in (1, 0, 1, None):
        world_size, accumulate = rng.integers(1, 4, 2).tolist()
        loaders = all_ranks(project, world_size, state, accumulate=accumulate, regroup=seed % 2 == 0)
        served = list(zip(*(list(islice(loader, steps and steps * accumulate)) for loader in loaders), strict=True))
        for at in range(0, len(served), accumulate):
            step = [batch for side_by_side in served[at : at + accumulate] for batch in side_by_side]
            assert [batch.ends_step for batch in step] == [False] * (len(step) - world_size) + [True] * world_size
            totals = sum(map(len, step)), sum(int((batch.labels != -100).sum()) for batch in step)
            assert {batch.step_totals for batch in step} == {totals}
            seen += rows(step)
        state = loaders[0].state_dict()
    assert sorted(seen) == list(range(300))


@pytest.mark.parametrize("mixed", [False, True])
def test_one_look_changes_nothing_and_more_looks_give_other_batches(project, mixed):
    def make():
        return MixedLoader({"a": project.loader()}, {"a": 1}) if mixed else project.loader()

    build(project)
    expected, looked, broken, resumed = rows(make()), make(), make(), make()
    next(iter(looked))
    assert rows(looked) == expected
    head = rows(islice(broken, 3))
    resumed.load_state_dict(broken.state_dict())
    next(iter(resumed))
    assert head + rows(resumed) == expected
    assert len({tuple(next(iter(looked)).row.tolist()) for _ in range(6)}) > 3


def test_the_training_split_is_shuffled_whatever_its_name(project):
    project.write("a.txt", sentences(200))
    project.build(splits={"train-clean-100": "a.txt"}, holdout={"dev": 0.3})
    training, held_out = ShardLoader(project.dataset), project.loader("dev")
    assert training.split == "train-clean-100" and rows(training) != rows(training) and rows(held_out) == rows(held_out)


def test_a_mix_in_which_an_id_would_mean_two_things_is_refused(project):
    shutil.copytree(build(project, 40).dataset, "small")
    loaders = {"large": build(project).loader(), "small": ShardLoader("small")}
    with pytest.raises(PrepadError, match=r"(?s)an id in text_ids.*unlike_ids=True"):
        MixedLoader(loaders, {"large": 1, "small": 1})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA device")
def test_a_loader_on_another_gpu_makes_no_context_on_the_first(project):
    script = """import torch, pipeline
list(pipeline.ShardLoader("results/data", device="cuda:1"))
print(torch._C._cuda_hasPrimaryContext(0))"""
    assert build(project).python(project.write("load.py", script), CUDA_VISIBLE_DEVICES="0,1").strip() == "False"


@pytest.mark.parametrize(("temperature", "world_size"), [(1, 1), (2, 1), (100, 2)])
def test_a_temperature_gives_shares_of_a_budget_in_tokens(project, temperature, world_size):
    shutil.copytree(build(project, 60, batching={"max_frames": 16}).dataset, "small")
    folders = {"large": build(project, 540).dataset, "small": "small"}
    sizes = np.array([sum(batch.step_totals.tokens for batch in ShardLoader(each)) for each in folders.values()])
    loaders = {name: ShardLoader(folder, rank=0, world_size=world_size) for name, folder in folders.items()}
    served = Counter()
    for batch in MixedLoader(loaders, temperature=temperature, tokens=20_000, unlike_ids=True):
        served[batch.drawn_from] += batch.step_totals.tokens
    shares = sizes ** (1 / temperature)
    assert [served[name] for name in folders] == pytest.approx(20_000 * shares / shares.sum(), rel=0.03)
