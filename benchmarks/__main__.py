"""python -m benchmarks [PATTERN]: run the measurements whose names match, and update results.json and the docs."""

import compileall
import json
import os
import re
import sys

from benchmarks import builds, fine_tuning, loading, own_costs, page, scale, training
from benchmarks.processes import REPOSITORY


def main(pattern=""):
    os.environ["HF_DATASETS_OFFLINE"] = "1"  # Otherwise it reports each load to the hub, and waits for that.
    compileall.compile_dir(REPOSITORY / "pipeline", quiet=1)  # as installing a wheel does
    for module in (builds, loading, training, fine_tuning, own_costs, scale):
        for name, measure in module.measurements().items():
            if re.search(pattern, name):
                result = measure()
                print(name, json.dumps(result), flush=True)
                page.record(name, result)
    page.update()


if __name__ == "__main__":
    main(*sys.argv[1:])
