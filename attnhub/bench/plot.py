"""The benchmark as a picture. It needs matplotlib."""

import io

from matplotlib.figure import Figure

from attnhub.bench.compare import Measurement

_MARKERS = "sD^vP<>Xph*"


def plot(results: dict[str, list[Measurement]], title: str, file_format: str) -> bytes:
    """A row a workload: a bar for the first contender and a mark for each other, relative to the best mark."""
    timed = {name: [found for found in each if found.ms] for name, each in results.items()}
    contenders = list(dict.fromkeys(found.backend for each in results.values() for found in each))
    figure = Figure(figsize=(11, 1.8 + 0.3 * len(results)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, mode in zip(panels, ("forward", "training"), strict=True):
        for row, each in enumerate(timed.values()):
            speeds = {found.backend: 1 / found.ms for found in each if found.mode == mode and found.ms}
            best = max((speed for name, speed in speeds.items() if name != contenders[0]), default=None)
            for name, speed in speeds.items():
                ratio, at = speed / (best or speed), contenders.index(name)
                if at == 0:
                    panel.barh(row, ratio, color="#b8d4ee", label=name)
                    panel.annotate(f"{ratio:.2f}x", (max(ratio, 1), row), (7, -3), textcoords="offset points", size=8)
                else:
                    style = {"marker": _MARKERS[at % len(_MARKERS)], "color": f"C{at}"}
                    panel.plot(ratio, row, linestyle="", markersize=4.5, label=name, **style)
        panel.axvline(1, color="grey", linewidth=0.7)
        panel.margins(x=0.12, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set(title="forward + backward" if mode == "training" else mode, xlabel="speed, relative to the best mark")
    panels[0].set_yticks(range(len(timed)), list(timed), parse_math=False)
    panels[0].invert_yaxis()
    handles = {
        label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    labels = [name for name in contenders if name in handles]
    figure.legend([handles[name] for name in labels], labels, loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(title)
    picture = io.BytesIO()
    figure.savefig(picture, format=file_format, dpi=110)
    return picture.getvalue()
