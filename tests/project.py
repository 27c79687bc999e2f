"""A user's folder, for tests to write files into and build in."""

import io
import json
import os
import random
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import yaml
from click.testing import CliRunner

from pipeline import ShardLoader, build
from pipeline.cli import main
from pipeline.graph.planning import STAGES
from pipeline.storage.manifest import read_manifest

REPOSITORY = Path(__file__).parents[1]
GPT2, BERT, ROBERTA = "openai-community/gpt2", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(path):
    return {"kind": "pretrained", "name": str(path)}


def sentences(count, seed=0, longest=30):
    rng = random.Random(seed)
    return [
        " ".join(f"w{int(rng.paretovariate(0.7)) % 500}" for _ in range(rng.randint(1, longest))) for _ in range(count)
    ]


def as_lists(batches):
    return [{key: tensor.tolist() for key, tensor in batch.items()} for batch in batches]


class Project:
    def __init__(self, root):
        self.root = root
        self.dataset = root / "results" / "data"

    def write(self, name, content):
        """Text, bytes, lines, or records for JSON Lines."""
        if isinstance(content, list):
            content = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in content)
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def settings(self, train="train.txt", fields=None, **settings):
        defaults = {"splits": {"train": train}, "fields": fields or {"text": {"type": "text"}}}
        return json.loads(json.dumps(defaults | {"batching": {"max_frames": 256}} | settings, default=str))

    def configure(self, *arguments, **settings):
        self.write(
            "config.yaml",
            yaml.safe_dump({"datasets": {"data": self.settings(*arguments, **settings)}}, sort_keys=False),
        )
        return self

    def build(self, *arguments, threads=2, **settings):
        """With `pipeline.build`. Returns the stage of each task that ran, as the logs tell."""
        if arguments or settings or not (self.root / "config.yaml").exists():
            self.configure(*arguments, **settings)
        for log in self.root.glob("*/.prepad/logs/*"):
            log.unlink()
        with redirect_stderr(io.StringIO()) as printed:
            build("config.yaml", threads=threads)
        self.summary = printed.getvalue()
        return [stage.name for stage in STAGES for _ in self.root.glob(f"*/.prepad/logs/{stage.name}-*")]

    def prepad(self, *arguments, status=0, **options):
        """As a process of its own. Returns all that it printed."""
        command = [sys.executable, "-P", "-m", "pipeline.cli", *map(str, arguments)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
        assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def command(self, *arguments, cores=2):
        return [
            sys.executable,
            "-P",
            "-m",
            "snakemake",
            "-s",
            REPOSITORY / "Snakefile",
            "--cores",
            str(cores),
            *arguments,
        ]

    def environment(self):
        """For a script that imports these helpers."""
        return os.environ | {"PYTHONPATH": str(REPOSITORY)}

    def python(self, *arguments, processes=1, **variables):
        """The output of a script, run on the CPU and under torchrun if need be. With KILL_AT it must die."""
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={processes}",
        ]
        on_cpu = {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *(torchrun if processes > 1 else ()), *map(str, arguments)]
        env = self.environment() | {"CUDA_VISIBLE_DEVICES": ""} | on_cpu | variables
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (done.returncode == 0) == ("KILL_AT" not in variables), done.stderr
        return done.stdout

    def snakemake(self, *arguments, cores=2, succeeds=True, env=None, **options):
        command, env = self.command(*arguments, cores=cores), os.environ | (env or {})
        done = subprocess.run(
            command, cwd=self.root, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        assert (done.returncode == 0) == succeeds and "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def cli(self, *arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    def loader(self, split="train", **options):
        return ShardLoader(self.dataset, split, **options)

    @property
    def manifest(self):
        return json.loads((self.dataset / "manifest.json").read_text())

    def tokenizer(self, field="text"):
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self.dataset / self.manifest["fields"][field]["vocabulary"]["files"][0]["path"]))

    def column(self, key, split="train", mask=None):
        """A key's value for each example, in row order, without padding where there is a mask for it."""
        found = {}
        for batch in self.loader(split):
            flags = (
                batch.get(mask or key.rsplit("_", 1)[0] + "_mask")
                if mask or key.endswith(("_ids", "_features"))
                else None
            )
            for place, row in enumerate(batch.row.tolist()):
                assert row == -1 or row not in found
                found[row] = (batch[key][place] if flags is None else batch[key][place][flags[place]]).tolist()
        return [found[row] for row in sorted(found) if row >= 0]

    def texts(self, field="text", split="train"):
        """As the build's own tokenizer spells them, with bos and eos."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(
            str(self.dataset / read_manifest(self.dataset).fields[field].vocabulary.bare_file.path)
        )
        return [tokenizer.decode(ids) for ids in self.column(f"{field}_ids", split)]

    def rejects(self):
        return [(each["line"], each["reason"]) for each in self.cli("rejects", self.dataset, "--json")]

    def stored_bytes(self, pattern="**/*"):
        return {
            str(path.relative_to(self.dataset)): path.read_bytes()
            for path in self.dataset.glob(pattern)
            if path.is_file()
        }
