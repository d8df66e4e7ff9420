"""Draws the ratios of docs/figures/gpu.csv and cpu.csv. Needs matplotlib."""

import matplotlib.pyplot as plt

from benchmarks.figures import PAGE, read

_COLOURS = {"gpu": "#1a7f5a", "cpu": "#3b6fb6"}


def _ratio(row: dict[str, str]) -> float:
    """To the quicker peer."""
    return min(float(row[t].rstrip("×")) for t in ("Ratio", "Ratio to ik") if row.get(t))


def _bars() -> list[tuple[str, str, str, float, str]]:
    """For each row: its line's label, its panel, its text, its ratio and its colour."""
    bars, taken = [], set()
    for name, colour in _COLOURS.items():
        for row in read(PAGE.parent / f"figures/{name}.csv"):
            label, ratio = f"{row['Machine']}: {row['Case']}", _ratio(row)
            phase, _, tokens = row["Phase"].partition(" of ")
            if (label, phase) in taken:  # a further prompt of the same case
                label += ", longer prompt"
            taken.add((label, phase))
            text = f"{ratio:.2f}×" + f" at {tokens}" * bool(tokens)
            bars.append((label, phase, text, ratio, colour))
    return bars


def main() -> None:
    bars = _bars()
    cases = list(dict.fromkeys(label for label, *_ in bars))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dllama", "font.size": 9})
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(10.5, 10), layout="tight")
    for panel, phase in zip(panels, ("decode", "prefill"), strict=True):
        for label, _, text, ratio, colour in (bar for bar in bars if bar[1] == phase):
            panel.bar_label(panel.barh(cases.index(label), ratio, color=colour), [text], padding=3)
        panel.axvline(1, color="black", linewidth=1, linestyle="--")
        panel.set(title=phase.capitalize(), xlabel="tokens/s, as a multiple of the quicker peer's")
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.25, y=0.01)
    panels[0].set_yticks(range(len(cases)), cases)
    panels[0].invert_yaxis()
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
