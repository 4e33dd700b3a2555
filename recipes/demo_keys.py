"""Run the demo with several fresh keys, and print both verdicts for each."""

import argparse
import json
import tempfile
from pathlib import Path

from hf_dwm.cli.demo import run_demo


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("key_count", type=int, nargs="?", default=10)
    for _ in range(parser.parse_args().key_count):
        with tempfile.TemporaryDirectory() as directory:
            demo = run_demo(Path(directory))
        results = {
            name: [report.verdict, report.p_value, demo.accuracy[name]]
            for name, report in demo.reports.items()
        }
        print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main()
