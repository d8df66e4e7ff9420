"""Draws the ratios in docs/performance.md's GPU and CPU tables. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_ROW = re.compile(r"^\| (.+?) \| (decode|prefill) \| [\d,.]+ \| [\d,.]+ \| ([\d.]+)× \|", re.M)
_COLOURS = {"GPU": "#1a7f5a", "CPU": "#3b6fb6"}


def main() -> None:
    sections = {part.split("\n")[0]: part for part in PAGE.read_text("utf-8").split("\n## ")}
    ratios = {
        (f"H100: {case}" if device == "GPU" else case, phase): (float(ratio), colour)
        for device, colour in _COLOURS.items()
        for case, phase, ratio in _ROW.findall(sections[device])
    }
    cases = list(dict.fromkeys(case for case, _ in ratios))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dllama", "font.size": 9})
    figure, panels = plt.subplots(1, 2, sharex=True, sharey=True, figsize=(9.5, 8), layout="tight")
    for panel, phase in zip(panels, ("decode", "prefill"), strict=True):
        for place, case in enumerate(cases):
            if (case, phase) in ratios:
                ratio, colour = ratios[case, phase]
                panel.bar_label(panel.barh(place, ratio, color=colour), fmt="%.2f×", padding=3)
        panel.axvline(1, color="black", linewidth=1, linestyle="--")
        panel.set(title=phase.capitalize(), xlabel="tokens/s, as a multiple of llama.cpp's")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12, y=0.01)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
