import json
import random
import shutil

import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

from pipeline import PrepadError, causal_lm_inputs, masks, varlen_arguments
from pipeline.fields.chat import template as templates
from tests.fields.test_chat_templates import TEMPLATES
from tests.project import SMOL, T5, pretrained, sentences

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)
TRIMMING = "{% for m in messages %}<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}<|im_end|>{% endfor %}"
MARKED = (
    "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
)


def exchange(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@pytest.fixture
def chat(project, hub):
    def build(rows, template=None, settings=None, model=SMOL, **options):
        field = {"type": "chat", "tokenizer": pretrained(hub(model))} | options
        field |= {"template": project.write("t.jinja", template)} if template else {}
        train = (
            rows
            if not isinstance(rows, list)
            else project.write("a.jsonl", [row if isinstance(row, dict) else {"chat": row} for row in rows])
        )
        project.build(train, {"chat": field}, **{"batching": {"max_frames": 16384}} | (settings or {}))

    return build


def supervised(project):
    tokenizer = project.tokenizer("chat")
    rows = project.column("labels", mask="chat_mask")
    return [tokenizer.decode([token for token in row if token != -100], skip_special_tokens=False) for row in rows]


def corpus_cases(corpora):
    def exchange_of(record):
        return exchange("\n\n".join(filter(None, [record["instruction"], record["input"]])), record["output"])

    alpaca = corpora / "chat_llamafactory" / "alpaca_en_demo.json"
    yield (
        alpaca,
        {"prompt": ["instruction", "input"], "completion": "output"},
        list(map(exchange_of, json.loads(alpaca.read_bytes()))),
    )
    gsm8k = corpora / "gsm8k" / "test.jsonl"
    records = map(json.loads, gsm8k.read_bytes().splitlines())
    yield gsm8k, {"prompt": "question", "completion": "answer"}, [exchange(r["question"], r["answer"]) for r in records]


@pytest.mark.parametrize("template", [None, INST, TRIMMING], ids=["own", "inst", "trimming"])
def test_real_conversations_give_transformers_ids_and_supervise_the_replies(project, chat, corpora, template):
    # Not AutoTokenizer: in transformers 5 it drops the digit splitting of this model's tokenizer.json.
    reference = PreTrainedTokenizerFast.from_pretrained(SMOL)
    for path, options, conversations in corpus_cases(corpora):
        chat(path, template, **options)
        expected = reference.apply_chat_template(conversations, chat_template=template, return_dict=False)
        assert project.column("chat_ids") == expected
        replies = [
            "".join(m["content"] + "<|im_end|>" for m in turns if m["role"] == "assistant") for turns in conversations
        ]
        # A space or newline of the template's may share a token with the reply's first character.
        assert ["".join(text.split()) for text in supervised(project)] == ["".join(text.split()) for text in replies]


def test_only_the_reply_and_its_end_of_turn_are_supervised(project, chat):
    rows = [exchange("Say: yes please", "yes please", "é😀 yes please", "ends in a space "), exchange("a", "")]
    chat(rows)
    assert supervised(project) == ["yes please<|im_end|>ends in a space <|im_end|>", "<|im_end|>"]
    chat(rows, TRIMMING)
    assert supervised(project)[0] == "yes please<|im_end|>ends in a space<|im_end|>"


def test_a_tokenizer_that_does_not_spell_bytes_is_located_by_offsets(project, chat):
    chat([exchange("good day", "good day", "again", "good night")], INST.replace("{{ bos_token }}", ""), model=T5)
    assert supervised(project) == ["good day</s> good night</s>"]


def test_tool_calls_content_parts_and_a_system_column(project, chat):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    parts = {"role": "user", "content": [{"type": "text", "text": "What "}, {"type": "text", "text": "time?"}]}
    turns = [
        parts,
        call,
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "It is noon."},
    ]
    chat([{"chat": turns, "tools": '[{"name": "now"}]', "system": "Be brief."}], WITH_TOOLS)
    assert supervised(project) == ['<call>{"name": "now", "arguments": {}}</call><|im_end|>It is noon.<|im_end|>']
    text = project.tokenizer("chat").decode(project.column("chat_ids")[0])
    assert text.startswith(
        'TOOLS [{"type": "function", "function": {"name": "now"}}]\nsystem\nBe brief.\nuser\nWhat time?'
    )


def test_a_row_with_nothing_to_supervise_is_left_out(project, chat):
    chat([exchange("word " * 100, "late"), exchange("alone"), exchange("a", "b")], max_length=50)
    assert project.rejects() == [
        (1, "chat has nothing to supervise: the prompt fills max_length 50"),
        (2, "chat has nothing to supervise: no assistant turn"),
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[0].content }}", "does not show which text"),
        ("{% for m in messages * 2 %}{{ m.content }}{% endfor %}", "does not show which text"),
        (
            "{% for m in messages %}{{ m.content }}{{ messages | string | length }}{% endfor %}",
            "line 1: .*does not show",
        ),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "The chat template, line 1"),
    ],
)
def test_a_template_that_hides_the_replies_or_leaves_the_sandbox_is_refused(chat, template, message):
    with pytest.raises(PrepadError, match=message):
        chat([exchange("a", "a long reply")], template)


def test_a_bad_conversation_is_an_error_or_is_skipped(project, chat):
    rows = [exchange("a", "b"), [{"from": "robot", "value": "x"}], "text", exchange("\ud83d", "b")]
    with pytest.raises(PrepadError, match=r"line 2: .*unknown role 'robot'"):
        chat(rows)
    chat(rows, settings={"on_bad_row": "skip"})
    assert [line for line, _ in project.rejects()] == [2, 3, 4]


@pytest.mark.parametrize("mode", ["best_fit", "concat"])
def test_a_packed_row_restarts_positions_and_labels(project, mode):
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 2, "a": 5, "b": 6, "c": 8}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("t.json")
    field = {"type": "text", "tokenizer": pretrained("t.json")}
    project.build(project.write("a.txt", ["a b", "c"]), {"text": field}, batching={"pack": {"length": 6, "mode": mode}})
    (batch,) = project.loader()
    assert batch.text_ids.tolist() == [[5, 6, 2, 8, 2, 0]] and batch.labels.tolist() == [[-100, 6, 2, -100, 2, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0]] and batch.segment_ids.tolist() == [[1, 1, 1, 2, 2, 0]]
    assert batch.cu_seqlens.tolist() == [0, 3, 5] and batch.row.tolist() == [[0, 1]] and len(batch) == 2
    assert varlen_arguments(batch)["cu_seqlens_q"].dtype == torch.int32
    assert masks.block_causal_mask(batch.segment_ids)[0, 4].tolist() == [False, False, False, True, True, False]


def test_best_fit_never_cuts_an_example_silently(project, chat):
    batching = {"pack": {"length": 8}}
    project.build(project.write("train.txt", ["a " * 20, "b"]), batching=batching)
    assert (
        sum(batch.text_mask.sum() for batch in project.loader()) == 23
        and "1 rows are longer than pack.length" in project.summary
    )
    project.build(fields={"text": {"type": "text", "overflow": "drop"}}, batching=batching)
    assert project.rejects() == [(1, "text has length 21, over max_length 8")]
    with pytest.raises(PrepadError, match="line 1: this row has"):
        chat([exchange("a", "b")], settings={"batching": batching})


@pytest.mark.parametrize("mode", ["best_fit", "concat"])
def test_step_totals_count_the_labels_of_packed_conversations(project, chat, mode):
    texts = sentences(80, longest=8)
    batching = {"pack": {"length": 128, "mode": mode}, "max_frames": 256}
    chat([exchange(*texts[at : at + 2]) for at in range(0, 80, 2)], settings={"batching": batching})
    batches = list(project.loader(regroup=True))
    assert all(batch.step_totals.tokens == (batch.labels != -100).sum() for batch in batches)
    assert sum(map(len, batches)) == 40
    shown = project.cli("show", "data", "--row", 3, "--full")
    assert "segment" in shown and "<|im_end|>⟧" in shown


@pytest.mark.parametrize("kind", ["eager", "sdpa", "sliding window"])
def test_the_loss_of_a_packed_batch_is_that_of_its_examples_one_by_one(project, kind):
    project.write("train.txt", sentences(25))
    project.build(fields={"text": {"type": "text", "eos": True}})
    examples = [torch.tensor([ids]) for ids in project.column("text_ids")]
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 200,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "initializer_range": 0.5,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if kind == "sliding window":
        model = MistralForCausalLM(MistralConfig(**sizes, sliding_window=8))
    else:
        model = LlamaForCausalLM(LlamaConfig(**sizes, attn_implementation=kind))
    expected = sum(model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in examples)
    packed = {"batching": {"pack": {"length": 64}, "max_frames": 192}, "rename": {"text_mask": "attention_mask"}}
    for options, settings in (({}, packed), ({"labels": "causal", "pad_side": "left"}, {})):
        project.build(fields={"text": {"type": "text", "eos": True} | options}, **settings)
        feed = (
            (lambda batch: batch.arguments_for(model.forward))
            if settings
            else (lambda batch: causal_lm_inputs(batch, model))
        )
        total = sum(model(**feed(batch)).loss * batch.step_totals.tokens for batch in project.loader())
        torch.testing.assert_close(total, expected, rtol=1e-5, atol=0)


def test_tool_calls_need_a_template_that_prints_them(project, chat, hub):
    call = {"role": "assistant", "tool_calls": [{"name": "now"}]}
    turns = [*exchange("time?"), call, {"role": "tool", "content": "12"}, {"role": "assistant", "content": "noon"}]
    with pytest.raises(
        PrepadError, match="line 1: the conversation has a tool call in turn 2, which this chat template"
    ):
        chat([turns])
    strict = (
        "{% for tool in tools %}{% endfor %}{% for m in messages %}"
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    named = [{"name": "default", "template": TRIMMING}, {"name": "tool_use", "template": strict + WITH_TOOLS}]
    project.write("own/tokenizer_config.json", json.dumps({"chat_template": named}))
    shutil.copy(hub(SMOL), "own")
    chat([{"chat": turns, "tools": [{"name": "now"}]}], tools="tools", tokenizer=pretrained("own"))
    assert supervised(project) == ['<call>{"name": "now", "arguments": {}}</call><|im_end|>noon<|im_end|>']


def shipped(name):
    return next(path for path in TEMPLATES if path.stem == name).read_text()


def text_of(project, row=0, field="chat"):
    return project.tokenizer(field).decode(project.column(f"{field}_ids")[row], skip_special_tokens=False)


def test_real_tool_conversations_get_the_template_s_own_syntax(project, chat, corpora):
    def message(turn):
        if turn["from"] == "function_call":
            return {"role": "assistant", "content": "", "tool_calls": [json.loads(turn["value"])]}
        return {"role": {"human": "user", "gpt": "assistant"}.get(turn["from"], "tool"), "content": turn["value"]}

    path, reference = (
        corpora / "chat_llamafactory/glaive_toolcall_en_demo.json",
        PreTrainedTokenizerFast.from_pretrained(SMOL),
    )
    chat(path, template := shipped("qwen2_5"), column="conversations")
    for ids, record in zip(project.column("chat_ids"), json.loads(path.read_bytes()), strict=True):
        tools = [{"type": "function", "function": tool} for tool in json.loads(record["tools"] or "[]")]
        messages = list(map(message, record["conversations"]))
        assert ids == reference.apply_chat_template(messages, tools or None, chat_template=template, return_dict=False)
    assert "<tool_call>" in "".join(supervised(project)) and "<tool_response>" not in "".join(supervised(project))


THOUGHTFUL = exchange("Six sevens?", "<think>\nAdd them.\n</think>\n\n42", "Half?", "<think>\nSplit.\n</think>\n\n21")


def test_reasoning_is_kept_counted_or_refused_with_ways_out_that_work(project, chat):
    chat([THOUGHTFUL], shipped("qwen3"))
    assert supervised(project) == ["42<|im_end|><think>\nSplit.\n</think>\n\n21<|im_end|>"]
    assert "train, chat: 1 earlier replies have reasoning that the chat template drops" in project.summary
    chat([THOUGHTFUL, exchange("a", "b")], shipped("qwen3"), train_on="each")
    assert supervised(project)[:2] == [f"{turn['content']}<|im_end|>" for turn in THOUGHTFUL[1::2]]
    assert "drops" not in project.summary and project.loader().in_source_order([0, 1, 2], "xyz") == [["x", "y"], ["z"]]
    stripping = TRIMMING.replace("m.content | trim", "m.content.split('</think>') | last | trim")
    with pytest.raises(PrepadError, match=r"(?s)line 1: .*reasoning in its last reply.*reasoning: drop"):
        chat([THOUGHTFUL], stripping)
    chat([THOUGHTFUL], stripping, reasoning="drop")
    assert supervised(project) == ["42<|im_end|>21<|im_end|>"]
    with pytest.raises(PrepadError, match="enable_thinking"):
        chat([THOUGHTFUL], shipped("laguna_v3"))
    chat([THOUGHTFUL], shipped("laguna_v3"), variables={"enable_thinking": True})
    assert "Split." in supervised(project)[0]
    chat([[THOUGHTFUL[0], {"role": "assistant", "thinking": "Add them.", "content": "42"}]])
    assert supervised(project) == [THOUGHTFUL[1]["content"] + "<|im_end|>"] and "<think> tags" in project.summary


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% endfor %}", "b<|im_start|>d<|im_start|>"),
        (
            "{% for m in messages %}<|im_start|>{{ m.role }}{{ '<filename>' if m.role == 'assistant' }}<repo_name>"
            "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt }}",
            "<filename><repo_name>b<|im_end|><filename><repo_name>d<|im_end|>",
        ),
        (TRIMMING.replace("{{ m.content | trim }}", MARKED), "bd"),
        ("{% for m in messages %}{{ m.role }}:\n{{ m.content + '\\n' }}{% endfor %}", "b\nuser:d\n<|im_end|>"),
    ],
    ids=["no stop token", "generated header", "markers", "plain text"],
)
def test_loss_runs_from_the_generation_prompt_through_the_stop(project, chat, template, expected):
    chat([exchange(*"abcd")], template)
    assert supervised(project) == [expected]


def test_flags_train_on_and_history_choose_the_replies(project, chat):
    flags = [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"loss_mask": 0}]
    chat([[*exchange("a"), {"from": "gpt", "value": "b"} | flag, *exchange("c", "d")] for flag in flags])
    assert supervised(project) == ["d<|im_end|>"] * 4
    chat([exchange(*"abcd")], train_on="last")
    whole = project.column("chat_ids")
    assert supervised(project) == ["d<|im_end|>"]
    chat([{"instruction": "c", "output": "d", "history": [["a", "b"]]}], prompt="instruction", completion="output")
    assert project.column("chat_ids") == whole and supervised(project) == ["d<|im_end|>"]


def test_every_layout_of_a_call_gives_the_same_ids_from_json_and_parquet(project, chat):
    def record(name, key, spell=lambda value: value):
        call = {"type": "function", "function": {"name": name, "arguments": spell({key: "Oban"})}}
        tools = [{"type": "function", "function": {"name": name, "parameters": {key: "string"}}}]
        return {"chat": [*exchange("When?"), {"role": "assistant", "tool_calls": [call]}], "tools": spell(tools)}

    plain = {"chat": exchange("a", "b")}
    chat([record("tide", "port"), record("bus", "stop"), plain], WITH_TOOLS)
    expected = project.column("chat_ids")
    parts = {"chat": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in plain["chat"]]}
    chat([record("tide", "port", json.dumps), record("bus", "stop", json.dumps), parts | {"tools": "null"}], WITH_TOOLS)
    assert project.column("chat_ids") == expected
    records = [record("tide", "port"), record("bus", "stop"), plain | {"tools": None}]
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    project.write("hook.py", "def same(records):\n    return records")
    for settings in ({}, {"transform": "hook.py:same"}):
        chat("a.parquet", WITH_TOOLS, settings)
        assert project.column("chat_ids") == expected
    turns = pa.array(map(json.dumps, plain["chat"]), pa.json_())
    parquet.write_table(pa.table({"chat": pa.ListArray.from_arrays([0, 2], turns)}), "b.parquet")
    chat("b.parquet", WITH_TOOLS)
    assert project.column("chat_ids") == expected[2:]


def test_tools_that_are_not_printed_are_refused_and_a_tool_template_file_is_found(project, chat, hub):
    rows = [{"chat": exchange("a", "b"), "tools": [{"name": "now"}]}]
    with pytest.raises(PrepadError, match=r"(?s)tool definitions.*tools: null"):
        chat(rows)
    chat(rows, tools=None)
    project.write("own/tokenizer_config.json", json.dumps({"eot_token": "<|endoftext|>", "chat_template": TRIMMING}))
    project.write("own/additional_chat_templates/tool_use.jinja", WITH_TOOLS.replace("<|im_end|>", "{{ eot_token }}"))
    shutil.copy(hub(SMOL), "own")
    chat(rows, tokenizer=pretrained("own"))
    assert supervised(project) == ["b<|endoftext|>"]
    assert project.loader().encode(rows).chat_ids.tolist() == project.column("chat_ids")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "mistral_nemo", "glm4moe"])
def test_the_outline_of_a_shape_finds_what_tracing_each_conversation_finds(project, chat, monkeypatch, name):
    rng = random.Random(0)
    pieces = ["a", "é😀", " ", "\n", '"', "<|im_end|>", "<|im_start|>assistant\n", "[INST]", "<b>", "word"]
    rows = [
        exchange(*("".join(rng.choices(pieces, k=rng.randint(0, 4))) for _ in range(2 * rng.randint(1, 3))))
        for _ in range(150)
    ]
    results = []
    for _ in range(2):
        chat(rows, shipped(name), {"on_bad_row": "skip"})
        results.append((project.column("labels", mask="chat_mask"), project.rejects()))
        monkeypatch.setattr(templates, "_spans_by_outline", lambda *_: None)
        shutil.rmtree("results")
    assert results[0] == results[1] and len(results[0][0]) > 100


def test_windows_with_nothing_to_supervise_are_left_out(project, chat):
    chat([exchange("word " * 100, "late")], max_length=32, overflow="window")
    assert supervised(project) == ["late<|im_end|>"] and project.manifest["splits"]["train"]["rows_kept"] == 1


def pairs(project, hub, records, **options):
    field = {"type": "chat", "tokenizer": pretrained(hub(SMOL)), "prompt": "prompt"} | options
    fields = {side: field | {"completion": side} for side in ("chosen", "rejected")}
    project.build(project.write("a.jsonl", records), fields, batching={"batch_size": 4})
    return [project.column(f"{side}_{key}", mask=f"{side}_mask") for side in fields for key in ("ids", "labels")]


def test_every_layout_of_a_preference_pair_gives_the_prompt_once(project, hub):
    question, (good, bad) = exchange("Tea?"), (exchange("Tea?", text) for text in ("Yes.", "Bricks."))
    records = [
        {"prompt": "Tea?", "chosen": "Yes.", "rejected": "Bricks."},
        {"prompt": question, "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": "Tea?", "chosen": good, "rejected": bad},
        {"prompt": question, "chosen": {"from": "gpt", "value": "Yes."}, "rejected": bad[1]},
    ]
    assert all(column == column[:1] * 4 for column in pairs(project, hub, records))
    assert text_of(project, field="rejected").endswith(
        "user\nTea?<|im_end|>\n<|im_start|>assistant\nBricks.<|im_end|>\n"
    )


def test_a_pair_is_cut_at_one_place_in_its_prompt_or_left_out_whole(project, hub):
    records = [
        {"prompt": "one " * 60 + "end?", "chosen": "Yes.", "rejected": "no " * 9},
        {"prompt": "a", "chosen": "b", "rejected": "no " * 99},
    ]
    chosen, good, rejected, bad = pairs(project, hub, records, max_length=64)
    prompts = [
        ids[0][: [label != -100 for label in labels[0]].index(True)]
        for ids, labels in ((chosen, good), (rejected, bad))
    ]
    assert prompts[0] == prompts[1] and list(map(len, rejected)) == [64, 64]
    assert "end?" in text_of(project, field="chosen") and text_of(project, field="rejected").endswith("<|im_end|>\n")
    pairs(project, hub, [*records, {"prompt": "a", "chosen": "b", "rejected": "c"}], max_length=64, overflow="drop")
    assert [line for line, _ in project.rejects()] == [1, 2]


def test_prompts_are_padded_on_the_left_and_generate_as_they_do_alone(project, hub):
    questions = ["What is two and two?", "Hi", "Name the largest planet of the solar system, please."]
    fields = {"prompt": {"type": "chat", "prompt": "q", "tokenizer": pretrained(hub(SMOL))}, "a": {"type": "string"}}
    project.build(
        project.write("a.jsonl", [{"q": q, "a": q[:2]} for q in questions]), fields, batching={"batch_size": 3}
    )
    (batch,), reference = project.loader(), PreTrainedTokenizerFast.from_pretrained(SMOL)
    assert "labels" not in batch and batch.prompt_mask[:, -1].all() and not batch.prompt_mask.all()
    model, options = (
        LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        {"max_new_tokens": 6, "min_new_tokens": 6},
    )
    together = model.generate(batch.prompt_ids, attention_mask=batch.prompt_mask, **options)[:, -6:]
    for row, answer, tokens in zip(batch.row.tolist(), batch.a, together, strict=True):
        alone = reference.apply_chat_template(exchange(questions[row]), add_generation_prompt=True, return_tensors="pt")
        assert answer == questions[row][:2] and tokens.tolist() == model.generate(**alone, **options)[0, -6:].tolist()
    project.build("a.jsonl", {"prompt": fields["prompt"] | {"max_length": 20}})
    assert text_of(project, 2, "prompt").endswith("please.<|im_end|>\n<|im_start|>assistant\n")


def test_the_commands_show_the_supervised_text_and_its_share(project, chat):
    chat([exchange("a <b>", "one\ntwo")], TRIMMING)
    count = sum(label != -100 for label in project.column("labels", mask="chat_mask")[0])
    line = f"train: {count} tokens are supervised, {count / len(project.column('chat_ids')[0]):.1%} of all."
    assert line in project.summary and line in project.cli("info", "data")
    assert "  │ ⟦one⟧\n  │ ⟦two<|im_end|>⟧\n" in project.cli("show", "data")
    project.cli("report", "data", "-o", "page.html")
    page = (project.root / "page.html").read_text()
    assert "<mark>two&lt;|im_end|&gt;</mark>" in page and "supervised tokens" in page and "<b>" not in page
