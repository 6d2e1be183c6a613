"""One contender against its fastest peer on each workload, from a benchmark's results, as a Markdown table.

attnhub bench --json > results.json
python benchmarks/standings.py results.json --of auto
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

OURS = ("auto", "triton")  # a contender whose name starts with one of these is no peer


class Standing(NamedTuple):
    workload: str
    mode: str
    ms: float
    peer: str
    peer_ms: float

    @property
    def speed(self) -> float:
        return self.peer_ms / self.ms


def standings(results: list[dict], contender: str, peers: list[str] | None) -> tuple[list[Standing], list[str]]:
    """Also the timings that cannot be compared, so that none drops out of a mean unseen."""
    times: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in results:
        times[row["workload"], row["mode"]].update({row["backend"]: row["ms"]} if row["ms"] else {})
    found, missing = [], []
    for (workload, mode), ms in times.items():
        rivals = [name for name in ms if name != contender and (name in peers if peers else not name.startswith(OURS))]
        if contender in ms and rivals:
            peer = min(rivals, key=ms.__getitem__)
            found.append(Standing(workload, mode, ms[contender], peer, ms[peer]))
        else:
            missing.append(f"{workload} {mode}")
    return found, missing


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="what `attnhub bench --json` printed")
    parser.add_argument("--of", default="auto", help="the contender, as it was named to --backend")
    parser.add_argument("--peers", nargs="+", help="the default is every contender that is not attnhub's own")
    options = parser.parse_args(arguments)
    run = json.loads(options.file.read_bytes())
    found, missing = standings(run["results"], options.of, options.peers)
    if not found:
        parser.error(f"{options.file} has no time of {options.of} beside that of a peer")

    print(f"| Workload | Pass | `{options.of}`, ms | Fastest peer, ms | Speed |\n|---|---|---|---|---|")
    for row in found:
        print(f"| {row.workload} | {row.mode} | {row.ms:.3g} | {row.peer_ms:.3g} ({row.peer}) | {row.speed:.3f} |")
    speeds = [row.speed for row in found]
    print(
        f"\nOn {run['gpu']}: {len(found)} timings from {min(speeds):.3f}x to {max(speeds):.3f}x, with a geometric mean "
        f"of {statistics.geometric_mean(speeds):.3f}x."
    )
    if missing:
        print(f"Not compared: {', '.join(missing)}.")


if __name__ == "__main__":
    main()
