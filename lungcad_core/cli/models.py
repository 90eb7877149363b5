"""`lungcad models`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from lungcad_core.cli._shared import json_option, print_json, print_table

if TYPE_CHECKING:
    from lungcad_core.learning.model_file import ModelCard


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...")
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Print model cards: training data, checks and credits.

    With no name, those of all shipped models.
    """
    from lungcad_core.learning.model_file import find_model, list_shipped_models, read_card

    cards = [read_card(find_model(name)) for name in names] or list_shipped_models()
    if as_json:
        print_json({"models": [asdict(card) for card in cards]})
        return
    for card in cards:
        print_card(card)


def print_card(card: ModelCard) -> None:
    click.secho(f"{card.name} ({card.task} model, version {card.version})", bold=True)
    facts = {"": card.summary, "Trained on: ": card.training_data, "Checked on: ": card.checked_on}
    facts |= {f"{name}: ": evidence for name, evidence in card.class_evidence.items()}
    for label, text in (facts | {"Credits: ": "; ".join(card.credits)}).items():
        if text:
            click.echo(click.wrap_text(label + text, 110, "  ", "    "))
    rows = [
        (
            f"  {metric.name}",
            f"{metric.value:.3f}",
            metric.interval and "{:.3f} to {:.3f}".format(*metric.interval),
            None if metric.baseline is None else f"{metric.baseline:.3f} ({metric.baseline_name})",
            metric.count,
        )
        for metric in card.figures
    ]
    if rows:
        print_table(("  Metric", "Value", "95% interval", "Baseline", "n"), rows)
    click.echo()
