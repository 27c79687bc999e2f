import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, MistralConfig, MistralForCausalLM, PreTrainedTokenizerFast

from pipeline import PrepadError, causal_lm_inputs, masks, varlen_arguments
from tests.project import SMOL, T5, pretrained, sentences

INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
)
TRIMMING = "{% for m in messages %}<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}<|im_end|>{% endfor %}"
WITH_TOOLS = (
    "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% generation %}{{ m.content.split('</think>')[-1] }}{% endgeneration %}"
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

    roles = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
    alpaca, glaive = (corpora / "chat_llamafactory" / f"{name}_en_demo.json" for name in ("alpaca", "glaive_toolcall"))
    yield (
        alpaca,
        {"prompt": ["instruction", "input"], "completion": "output"},
        list(map(exchange_of, json.loads(alpaca.read_bytes()))),
    )
    turns = [
        [{"role": roles[t["from"]], "content": t["value"]} for t in r["conversations"]]
        for r in json.loads(glaive.read_bytes())
    ]
    yield glaive, {"column": "conversations"}, turns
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


def test_tool_calls_parts_and_rewritten_replies(project, chat):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
    parts = {"role": "user", "content": [{"type": "text", "text": "What "}, {"type": "text", "text": "time?"}]}
    turns = [
        parts,
        call,
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "hm</think>It is noon."},
    ]
    chat(
        [{"chat": turns, "tools": '[{"name": "now"}]', "system": "Be brief."}],
        WITH_TOOLS,
        tools="tools",
        system="system",
    )
    assert supervised(project) == ['<call>{"name": "now", "arguments": {}}</call><|im_end|>It is noon.<|im_end|>']
    text = project.tokenizer("chat").decode(project.column("chat_ids")[0])
    assert text.startswith('TOOLS [{"name": "now"}]\nsystem\nBe brief.\nuser\nWhat time?')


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
    field = {"type": "text", "tokenizer": pretrained("t.json"), "eos": mode == "best_fit"}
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
        sum(batch.text_mask.sum() for batch in project.loader()) == 21
        and "1 rows are longer than pack.length" in project.summary
    )
    project.build(fields={"text": {"type": "text", "overflow": "drop"}}, batching=batching)
    assert project.rejects() == [(1, "text has length 20, over max_length 8")]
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
    call = {"role": "assistant", "tool_calls": [{"function": "now"}]}
    turns = [*exchange("time?"), call, {"role": "tool", "content": "12"}, {"role": "assistant", "content": "noon"}]
    with pytest.raises(PrepadError, match="line 1: the conversation has tool calls, which this chat template does not"):
        chat([turns])
    strict = (
        "{% for tool in tools %}{% endfor %}{% for m in messages %}"
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
    )
    templates = [{"name": "default", "template": TRIMMING}, {"name": "tool_use", "template": strict + WITH_TOOLS}]
    project.write("own/tokenizer_config.json", json.dumps({"chat_template": templates}))
    shutil.copy(hub(SMOL), "own")
    chat([{"chat": turns, "tools": [{"name": "now"}]}], tools="tools", tokenizer=pretrained("own"))
    assert supervised(project) == ['<call>"now"</call><|im_end|>noon<|im_end|>']
