"""results.json holds the figures. The tables and the chart in docs/ are drawn from it."""

import json
import math
import re
from pathlib import Path
from statistics import mean

from benchmarks.models import CURRENT

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
# What a reader needs to choose a tool. results.json has the rest.
SHOWN = (
    r"build: (Llama 3, (.*pipeline|1 GB (of CSV|in))|Qwen, 500|(BERT|T5|XLM-R|word), |1,000|tagging|100,000 spans"
    r"|(packed chat|tool conv|preference).*Llama|log-mel|Whisper)"
)
CHARTED = (
    r"build: (.*, 1 GB$|Llama 3, prose$|Qwen, 5|1,000|tagging|packed chat, L|pref.*L|Whisper|log-mel)|load: |train"
)


def read():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def record(name, result):
    rounded = json.loads(json.dumps(read() | {name: result}), parse_float=lambda text: float(f"{float(text):.6g}"))
    RESULTS.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items()) + "\n}\n"
    )


def number(value):
    return (
        f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    )


def times(ratio):
    """With another digit under 2, so that a near miss is not rounded up to it."""
    return f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "".join(
        "| " + " | ".join(cell if isinstance(cell, str) else number(cell) for cell in line) + " |\n" for line in lines
    )


def ratios(results, prefix):
    """Name, prepad's figure, the fastest peer, its figure, and how many times faster prepad is."""
    for name, result in sorted(results.items(), key=lambda item: item[0].lower()):
        if re.match(prefix, name):
            work, ours, in_seconds = name.split(": ", 1)[1], result["prepad"], result["unit"] == "s"
            rows = [
                (work, ours, peer, theirs, theirs / ours if in_seconds else ours / theirs)
                for peer, theirs in result["peers"].items()
            ]
            yield min(rows, key=lambda row: row[-1])


def comparison(results, prefix, unit):
    rows = [(*row, f"**{times(ratio)}**" if ratio >= 2 else times(ratio)) for *row, ratio in ratios(results, prefix)]
    return table(["work", f"prepad, {unit}", "fastest peer", f"peer, {unit}", "prepad is faster by"], rows)


def headline(results):
    def cell(name):
        ((_, ours, _, theirs, ratio),) = ratios(results, f"build: {name}$")
        return f"{number(ours)} s against {number(theirs)} s: **{times(ratio)}**"

    sizes = {"prose": "100 MB of prose", "1 GB": "1 GB", "1 GB of Parquet, packed": "1 GB of Parquet, packed"}
    return table(
        ["tokenizer", *sizes.values()], [(model, *(cell(f"{model}, {s}") for s in sizes)) for model in CURRENT]
    )


def tables(results):
    strategies, small = results["cost: strategies, prose"], results["cost: strategies, small"]
    commands = results["cost: commands, small"], results["cost: commands, prose"]
    training, planner = results["train: multi30k"], results["cost: planner"]
    random_seconds = max(training["peers"].values())
    tuned = results["train: banking77"]["runs"]
    return {
        "headline": headline(results),
        "builds": comparison(results, SHOWN, "s"),
        "loading": comparison(results, "load", "M/s"),
        "training": table(
            ["a step is", "CPU s", "share of the time", "validation loss, seeds 0 to 4", "mean"],
            [
                (
                    run["batches"],
                    run["s"],
                    run["s"] / random_seconds,
                    ", ".join(f"{loss:.3f}" for loss in run["losses"]),
                    f"{mean(run['losses']):.3f}",
                )
                for run in training["runs"]
            ],
        ),
        "sources": table(["the prose as", "s"], results["cost: sources"].items()),
        "inference": comparison(results, "predict", "s"),
        "trainers": table(
            ["trainer", "steps", "s", "faster by", "test accuracy, by seed", "mean"],
            [
                (
                    *(name, run["steps"], run["s"], times(tuned["Trainer"]["s"] / run["s"])),
                    ", ".join(f"{accuracy:.1%}" for accuracy in run["accuracies"]),
                    f"{mean(run['accuracies']):.1%}",
                )
                for name, run in tuned.items()
            ],
        ),
        "strategies": table(
            [
                "lazy, cache",
                "build, s",
                "opening, s",
                "first epoch, M/s",
                "later epochs, M/s",
                "disk, MB",
                "1,000 rows: build + opening, s",
            ],
            [(name, *row.values(), small[name]["build s"] + small[name]["open s"]) for name, row in strategies.items()],
        ),
        "rebuilds": table(
            ["run", "s"],
            [*results["cost: rebuilds"].items(), *((f"cold, {k}", v) for k, v in results["cost: many files"].items())],
        ),
        "commands": table(
            ["prepad ...", "1,000 rows, s", "prose, s"],
            [(f"`{name}`", commands[0][name], commands[1][name]) for name in commands[0]],
        ),
        "planner": table(
            ["measure", "result"],
            [(name, f"{value:.3%}" if re.search("padding|fill", name) else value) for name, value in planner.items()],
        ),
        "scale": table(
            ["build", "s", "rows", "largest job, MB", "first batch, s", "serial", "on 8 cores", "on 64 cores"],
            [
                (
                    name.removeprefix("scale: "),
                    *(row["s"], row["rows"], max(row["peak_mb"].values()), row["first batch s"]),
                    *(f"{row['serial']:.1%}", times(row["8 cores"]), times(row["64 cores"])),
                )
                for name, row in results.items()
                if name.startswith("scale: ") and "rows" in row
            ],
        ),
        "terabyte": table(["measure", "result"], results["scale: 1 TB graph"].items()),
    }


def chart(results):
    rows = list(ratios(results, CHARTED))
    height, origin, per_doubling = 20 * len(rows) + 40, 470, 48
    body = f'<rect width="820" height="{height}" fill="white"/>'
    for power in range(-1, 7):
        x = origin + power * per_doubling
        body += f'<path d="M{x} 22V{height}" stroke="{"#ddd" if power else "#333"}"/>'
        body += f'<text x="{x}" y="15" text-anchor="middle">{2.0**power:g}x</text>'
    for place, (name, _, peer, _, ratio) in enumerate(rows):
        y, length = 30 + 20 * place, math.log2(ratio) * per_doubling
        body += f'<text x="{origin - 62}" y="{y + 11}" text-anchor="end">{name} / {peer}</text>'
        body += f'<path d="M{origin} {y}h{length:.0f}v14H{origin}z" fill="{"#2f6fb3" if ratio >= 1 else "#d9772b"}"/>'
        body += f'<text x="{origin + max(length, 0) + 5:.0f}" y="{y + 11}">{times(ratio)}</text>\n'
    style = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 {height}" {style}>{body}</svg>\n'


def filled(page, drawn):
    """A page with each `<!-- table: name -->` block drawn again."""
    return re.sub(
        r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", lambda m: m[1] + drawn[m[2]] + m[3], page, flags=re.DOTALL
    )


def update():
    results = read()
    drawn = tables(results)
    for path in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        path.write_text(filled(path.read_text(), drawn))
    (DOCS / "benchmarks.svg").write_text(chart(results))
