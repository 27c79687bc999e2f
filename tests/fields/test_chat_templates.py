"""Every template that TRL ships, against what transformers renders after each turn's generation prompt."""

import json
import os
import re
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from pipeline import PrepadError
from tests.project import pretrained

TEMPLATES = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
TOKEN_LIKE = r"<[|｜][^<>\s'\"{}]+>|<[\w]+\|>|</?(?:think|assistant|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
# What these models' generation configs stop at.
STOPS = (
    *(
        "<EOS>",
        "</s>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|END_OF_TURN_TOKEN|>",
        "<｜end▁of▁sentence｜>",
        "<end_of_turn>",
        "<turn|>",
    ),
    *("<|tool_response>", "<|return|>", "<|call|>", "<|end|>", "<end_of_utterance>", "</assistant>", "<|eot|>"),
    "<|content_model_end_sampling|>",
)
GLM_STOPS = "<|user|>", "<|observation|>"


def user(text):
    return {"role": "user", "content": text}


def reply(text, reasoning=None, calls=()):
    made = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": {"port": value}}}
        for n, (name, value) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": made}
    return {key: value for key, value in message.items() if value or key == "content"}


def result(text, name="tide", number=0):
    return {"role": "tool", "name": name, "tool_call_id": f"abcdefgh{number}", "content": text}


PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "Where"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"About {name} D{n}", "parameters": PARAMETERS}}
    for n, name in enumerate(["tide", "wind"])
]
CALL = reply("", calls=[("tide", "Oban V0")])
# Each text has a word such as A1, by which it is found: A, R and V are the model's to write.
CONVERSATIONS = {
    "plain": [user("Tea U1?"), reply("Yes, café A1.")],
    "multi-turn": [user("Tea U1?"), reply("Yes A1."), user("You said: Yes. U2"), reply("Two\nlines A2")],
    "system": [{"role": "system", "content": "Be brief S1."}, user("Tea U1?"), reply("Yes A1.")],
    "reasoning": [user("Sum U1?"), reply("42 A1", "Six sevens R1")],
    "earlier reasoning": [user("Sum U1?"), reply("42 A1", "Hm R1"), user("Half U2?"), reply("21 A2", "So R2")],
    "call": [user("Tide U1?"), CALL],
    "call and answer": [user("Tide U1?"), CALL, result("noon X1"), reply("At noon A1."), user("Ta U2"), reply("Ok A2")],
    "two calls": [
        user("Both U1?"),
        reply("", calls=[("tide", "Oban V0"), ("wind", "Leith V1")]),
        *(result("noon X1"), result("west X2", "wind", 1)),
        reply("Noon A1."),
    ],
}


def forms(messages, source):
    """Every way in which a user of transformers might hand these messages to a template."""
    keys = "reasoning_content", "thinking", "reasoning", "part", "inline"
    keys = keys[:-1] if "reasoning_content" in source else keys  # Tags are foreign to a template with its own place.
    for key, parts, as_text, empty in product(keys, [False, True], [False, True], ["", None]):
        form = json.loads(json.dumps(messages))
        for message in form:
            thought, text = message.pop("reasoning_content", None), message["content"]
            if thought and key == "inline":
                text = f"<think>\n{thought}\n</think>\n\n{text}"
            elif thought and key != "part":
                message[key] = thought
            lead = [{"type": "thinking", "thinking": thought}] if thought and key == "part" else []
            message["content"] = [*lead, {"type": "text", "text": text}] if parts or lead else text or empty
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield form


def render(source, messages, tools, prompt=False, marked=False):
    try:
        texts, spans = render_jinja_template(
            [messages], tools, None, source, marked, add_generation_prompt=prompt, strftime_now=lambda _: "", **TOKENS
        )
    except Exception:
        return "", []
    return texts[0], spans[0] if marked else []


def words(value, kinds="A-Z"):
    return re.findall(rf"\b[{kinds}]\d\b", json.dumps(value).replace("\\n", " "))


def is_whole(text, messages, tools):
    """Earlier reasoning may be missing. Python's own spelling of an object is no rendering."""
    needed = set(words([messages, tools])) - set(words(messages[:-1], "R"))
    return all(word in text for word in needed) and not re.search(r"\{'(type|port)': ", text)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A token for each byte, and for whatever looks like one in a template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    found = {token for path in TEMPLATES for token in re.findall(TOKEN_LIKE, path.read_text())}
    tokenizer.add_special_tokens(sorted({*found, *TOKENS.values(), *STOPS, *GLM_STOPS, "<|assistant|>"}))
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return folder


def built(project, tokenizer, source):
    """For each conversation that is kept, its text and its supervised spans."""
    rows = [{"chat": own, "tools": TOOLS if "call" in name else None} for name, own in CONVERSATIONS.items()]
    field = {"type": "chat", "tokenizer": pretrained(tokenizer), "template": project.write("t.jinja", source)}
    try:
        project.build(project.write("a.jsonl", rows), {"chat": field}, on_bad_row="skip", batching={"batch_size": 8})
    except PrepadError:
        return {}
    refused, decode, found = {line for line, _ in project.rejects()}, project.tokenizer("chat").decode, {}
    names = [name for line, name in enumerate(CONVERSATIONS, 1) if line not in refused]
    for name, *row in zip(names, project.column("chat_ids"), project.column("labels", mask="chat_mask"), strict=True):
        text, spans = "", []
        for has_loss, run in groupby(zip(*row, strict=True), lambda pair: pair[1] != -100):
            start, text = len(text), text + decode([token for token, _ in run], skip_special_tokens=False)
            spans += [(start, len(text))] * has_loss
        found[name] = text, spans
    return found


def assert_follows_the_generation_prompts(source, form, tools, text, spans, stops):
    turns = [number for number, message in enumerate(form) if message["role"] == "assistant"]
    assert len(spans) == len(turns)
    for number, (start, end) in zip(turns, spans, strict=True):
        prompt, own = render(source, form[:number], tools, prompt=True)[0], text[start:end]
        assert own.endswith(stops) and not any(stop in own[:-1] for stop in stops if stop != "<|end|>"), own
        assert words(own) == [word for word in words(text) if word in words(form[number])], own
        if text.startswith(prompt):
            assert start == len(prompt)
        else:  # What comes before it is a header that the prompt has too, and it has no more of that prompt.
            header, rest = re.split(r"\b[A-Z]\d\b", text[:start])[-1], re.split(r"\b[A-Z]\d\b", prompt)[-1]
            assert rest.startswith(header) and len(os.path.commonprefix([rest[len(header) :], own])) < 3  # noqa: RUF071


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_trains_what_follows_its_generation_prompts_and_loses_nothing(project, tokenizer, path):
    source = re.sub(r"strftime_now\(", "'{}'.format(", path.read_text())  # The date is not what is tested.
    has_markers, found = bool(re.search(r"{%-?\s*generation", source)), built(project, tokenizer, source)
    stops = GLM_STOPS if path.stem.startswith("glm") else STOPS
    for name, messages in CONVERSATIONS.items():
        tools = TOOLS if "call" in name else None
        distinct = {json.dumps(form): form for form in forms(messages, source)}.values()
        whole = [(form, own) for form in distinct if is_whole(own := render(source, form, tools)[0], messages, tools)]
        if name not in found:
            assert not whole, f"{name} is refused, though the template can print it"
            continue
        text, spans = found[name]
        form = next((form for form, own in whole if text.startswith(own) and text[len(own) :] in ("", *stops)), None)
        assert form, f"{name}: transformers prints no such text: {text!r}"
        if has_markers:
            marked = {at for start, end in render(source, form, tools, marked=True)[1] for at in range(start, end)}
            assert {at for start, end in spans for at in range(start, end)} == marked, name
        else:
            assert_follows_the_generation_prompts(source, form, tools, text, spans, stops)
