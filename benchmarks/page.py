import json
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")


def record(name, result):
    r = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    RESULTS.write_text(json.dumps(r | {name: result}))


def update():
    pass
