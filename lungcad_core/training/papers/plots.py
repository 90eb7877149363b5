"""ROC curves, accuracies and confusion matrices of an experiment, as pictures to embed."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from lungcad_core.reporting.images import encode_data_uri


def render_plots(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Each plot's caption and PNG."""
    # A scanner's name is the user's text, and not a formula.
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9, "figure.dpi": 130}):
        if "methods" in result:
            caption = "ROC curves of held-out scores. Dots mark the table's operating points, and crosses the paper's."
            return [(caption, _encode_png(_plot_roc_curves(select_nodule_scores(result))))]
        designs = result["designs"]
        return [
            (
                "Accuracy of each fold, and the mean. The dotted line is the commonest class.",
                _encode_png(_plot_fold_accuracies(designs)),
            )
        ] + [
            (
                f"{name}: percent of each true class (rows) given each class (columns).",
                _encode_png(_plot_confusion_matrices(design["methods"])),
            )
            for name, design in designs.items()
        ]


def _encode_png(figure: Figure) -> str:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return encode_data_uri(np.asarray(canvas.buffer_rgba())[..., :3])


def _plot_roc_curves(scores: dict[str, Any]) -> Figure:
    figure = Figure((6.5, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for method, row in scores.items():
        (line,) = axes.plot(*row["roc"].values(), label=f"{method}, AUC {row['auc']:.3f}", linewidth=1.2)
        for point, marker in ((row, "o"), (row.get("published"), "x")):
            if point:
                axes.plot(1 - point["specificity"], point["sensitivity"], marker, color=line.get_color())
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1.005), aspect="equal")
    axes.legend(loc="lower right")
    return figure


def _plot_fold_accuracies(designs: dict[str, Any]) -> Figure:
    figure = Figure((7.5, 1.2 + 0.55 * len(designs)), layout="constrained")
    axes = figure.subplots()
    for row, design in enumerate(designs.values()):
        axes.vlines(100 * design["commonest_class"], row - 0.4, row + 0.4, "grey", ":")
        for number, (method, score) in enumerate(design["methods"].items()):
            position = row + 0.22 * (number - (len(design["methods"]) - 1) / 2)
            values = 100 * np.array(score["accuracies"], float)
            axes.plot(values, np.full(len(values), position), ".", color=f"C{number}", alpha=0.4)
            axes.plot(100 * score["mean"], position, "D", color=f"C{number}", label=None if row else method)
    axes.set(xlabel="Accuracy, %", xlim=(0, 101), ylim=(len(designs) - 0.5, -0.5))
    axes.set_yticks(range(len(designs)), [name.replace(" to ", "\nto ") for name in designs])
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _plot_confusion_matrices(scores: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.3), layout="constrained")
    for axes, (method, score) in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores.items(), strict=True):
        counts = np.array(score["confusion"])
        classes = score["classes"]
        percent = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axes.imshow(percent, "Blues", vmin=0, vmax=100)
        for (row, column), value in np.ndenumerate(percent):
            if counts[row, column]:
                axes.text(column, row, f"{value:.0f}", ha="center", va="center", color="w" if value > 55 else "k")
        axes.set_xticks(range(len(classes)), classes, rotation=40, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        axes.set_title(method)
    return figure


def select_nodule_scores(result: dict[str, Any]) -> dict[str, Any]:
    """The methods that were asked for, and the ruler in any case."""
    return result["methods"] | {"ruler": result["baseline"]}
