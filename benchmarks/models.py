"""The tokenizers that are measured, as local folders, so that no system's time includes the hub's.

Those that the hub gives only after a login come from their makers' Python packages, converted by transformers.
"""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.inputs import made_once

ON_THE_HUB = {
    "Llama 3": "HuggingFaceTB/SmolLM3-3B",
    "ModernBERT": "answerdotai/ModernBERT-base",
    "GPT-2": "openai-community/gpt2",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
    "XLM-R": "FacebookAI/xlm-roberta-base",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@made_once("packages/{}")
def _package(path, requirement):
    """Unpacked, and never imported."""
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", path, requirement], check=True)
    zipfile.ZipFile(next(path.glob("*.whl"))).extractall(path)


def _from_ranks(ranks, pattern, specials):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return TikTokenConverter(str(ranks), pattern, extra_special_tokens=specials).converted()


def _pattern_in(source, name):
    return re.search(rf'{name} = r"""(.*)"""', source.read_text())[1]


def _qwen(_):
    from tokenizers import normalizers

    utils = _package("qwen-agent==0.0.34") / "qwen_agent" / "utils"
    pattern = _pattern_in(utils / "tokenization_qwen.py", "PAT_STR")
    tokenizer = _from_ranks(utils / "qwen.tiktoken", pattern, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.normalizer, tokenizer.model.ignore_merges = normalizers.NFC(), False  # as in Qwen's own file
    return tokenizer


def _llama_4(_):
    folder = _package("llama-models==0.3.0") / "llama_models" / "llama4"
    pattern = _pattern_in(folder / "tokenizer.py", "O200K_PATTERN")
    return _from_ranks(folder / "tokenizer.model", pattern, ["<|begin_of_text|>", "<|end_of_text|>"])


def _mistral_data():
    return _package("mistral-common==1.13.1") / "mistral_common" / "data"


def _tekken(folder):
    saved = json.loads((_mistral_data() / "tekken_240911.json").read_bytes())
    config = saved["config"]
    tokens = saved["vocab"][: config["default_vocab_size"] - config["default_num_special_tokens"]]
    (folder / "ranks").write_text("".join(f"{token['token_bytes']} {token['rank']}\n" for token in tokens))
    return _from_ranks(folder / "ranks", config["pattern"], ["<unk>", "<s>", "</s>"])


def _mistral_7b(folder):
    from transformers import LlamaTokenizer

    (folder / "source").mkdir()
    (folder / "source" / "tokenizer.model").write_bytes((_mistral_data() / "tokenizer.model.v1").read_bytes())
    return LlamaTokenizer.from_pretrained(folder / "source", add_bos_token=True).backend_tokenizer


def _llama_2_layout(folder):
    """Mistral's vocabulary, with a normalizer where that has a pre-tokenizer."""
    from tokenizers import normalizers

    tokenizer = _mistral_7b(folder)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return tokenizer


CONVERTED = {
    "Qwen": _qwen,
    "Llama 4": _llama_4,
    "Tekken": _tekken,
    "Mistral 7B": _mistral_7b,
    "Llama 2 layout": _llama_2_layout,
}
CURRENT = ["Llama 3", *CONVERTED, "ModernBERT"]


@made_once("tokenizers/{}")
def tokenizer(path, model):
    from huggingface_hub import hf_hub_download

    if model in CONVERTED:
        path.mkdir()
        CONVERTED[model](path).save(str(path / "tokenizer.json"))
    else:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            hf_hub_download(ON_THE_HUB[model], file, local_dir=path)


TEMPLATES = {"Llama 3": ("llama3_1", "<|begin_of_text|>", "<|eot_id|>"), "Qwen": ("qwen3", None, "<|im_end|>")}


@made_once("tokenizers/{} chat")
def with_template(path, model):
    """With its model's chat template, of which TRL has a copy."""
    from tokenizers import Tokenizer

    name, bos, eos = TEMPLATES[model]
    path.mkdir()
    own = Tokenizer.from_file(str(tokenizer(model) / "tokenizer.json"))
    own.add_special_tokens(["<|eot_id|>"] if bos else ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    own.save(str(path / "tokenizer.json"))
    shutil.copy(Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja", path / "chat_template.jinja")
    (path / "tokenizer_config.json").write_text(json.dumps({"bos_token": bos, "eos_token": eos, "pad_token": eos}))
