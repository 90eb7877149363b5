"""`lungcad train`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import lungcad_core as lc
from lungcad_core.cli._rois import COLLECTION, load_rois
from lungcad_core.cli._shared import (
    device_option,
    json_option,
    overwrite_option,
    print_json,
    print_notes,
    print_table,
    show_progress_bar,
)
from lungcad_core.cli.models import print_card

if TYPE_CHECKING:
    from lungcad_core.learning.model_file import Arrays, ModelCard


@click.group()
def command() -> None:
    """Train a model and write its file.

    Except for `ild`, an interrupted run resumes when the same command is given again.
    """


def add_training_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        overwrite_option,
        device_option,
        click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same model."),
        click.option("--effort", type=click.FloatRange(0, min_open=True), default=1.0, help="Scales training time."),
        click.option("--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The model file."),
        click.argument("data", type=click.Path(exists=True, path_type=Path)),
    ):
        function = option(function)
    return function


whole_option = click.option(
    "--whole",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The whole scans and cubes that DATA/whole lists, to train the 3D networks.",
)


def check_output_file(out: Path, overwrite: bool) -> None:
    """Refuse to replace anything but a model file as LungCAD saved it, which its own digest shows."""
    from lungcad_core.learning.model_file import read_model
    from lungcad_core.output_staging import WouldOverwriteError

    if out.exists() and not overwrite:
        try:
            read_model(out)
        except lc.LungCADError as error:
            raise WouldOverwriteError.from_cause("The file is not a model as LungCAD saved it.", out) from error


def run_recipe(
    recipe: Callable[..., tuple[ModelCard, Arrays]],
    *data: Any,
    out: Path,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run a recipe with checkpoints beside the model file, then write that file and print its card."""
    from lungcad_core.learning.model_file import write_model

    check_output_file(out, overwrite)
    checkpoints = out.with_name(out.name + ".checkpoints")
    with show_progress_bar() as progress:
        card = write_model(out, *recipe(*data, checkpoints, name=out.stem, progress=progress, **settings))
    with suppress(OSError):
        for file in [*checkpoints.glob("*.safetensors"), *checkpoints.glob("*-*.json")]:
            file.unlink()
        checkpoints.rmdir()
    if as_json:
        print_json(asdict(card))
    else:
        print_card(card)


@command.command()
@click.option(
    "--method",
    type=click.Choice(["lungcad", "dbn", "cnn", "sift-lbp-knn", "fractal-svm"], case_sensitive=False),
    default="lungcad",
    help="Our own model, or one of the nodule paper's.",
)
@whole_option
@add_training_options
def nodule(data: Path, method: str, whole: Path | None, **options: Any) -> None:
    """A nodule model, from DATA/nodules. Our own fits raters for slices or, with --whole, the 3D networks."""
    if method == "lungcad":
        from lungcad_core.training.nodules.recipe import train_nodule_model

        run_recipe(train_nodule_model, data, whole, **options)
        return
    if whole:
        raise lc.LungCADError("The paper's methods learn from slices. Drop --whole.")
    from lungcad_core.nodule.dataset import NoduleSet
    from lungcad_core.nodule.paper.training import train_paper_model

    run_recipe(train_paper_model, method, NoduleSet.load(data), **options)


@command.command()
@whole_option
@add_training_options
def lungs(data: Path, whole: Path | None, **options: Any) -> None:
    """The chest model, fine-tuned on DATA/scans or, with --whole, on whole scans and blocks."""
    from lungcad_core.training.anatomy.chest_recipe import train_chest_model

    run_recipe(train_chest_model, data, whole, **options)


@command.command()
@whole_option
@add_training_options
def lobes(data: Path, whole: Path | None, **options: Any) -> None:
    """The lobe model, fine-tuned on DATA/lobes/shapes.npz and, with --whole, on real scans' fissures and trees."""
    from lungcad_core.training.anatomy.lobe_recipe import train_lobe_model

    run_recipe(train_lobe_model, data, whole, **options)


@command.command()
@whole_option
@add_training_options
def starter(data: Path, whole: Path | None, **options: Any) -> None:
    """The starter pattern model, fine-tuned on DATA/scans, DATA/patterns, simulated disease and, for depth, --whole."""
    from lungcad_core.training.patterns.recipe import train_starter_model

    run_recipe(train_starter_model, data, whole, **options)


@command.command()
@click.option(
    "--method",
    type=click.Choice(["lungcad", "cnn", "svm"], case_sensitive=False),
    default="lungcad",
    help="Fine-tune the starter model, or train the ILD paper's CNN or SVM.",
)
@click.option("--depth", type=click.IntRange(1, 4), help="The CNN's convolutions; 4 by default.")
@click.option("--folds", type=click.IntRange(2), default=5, show_default=True, help="Patient-wise folds.")
@add_training_options
def ild(data: Path, method: str, depth: int | None, out: Path, overwrite: bool, as_json: bool, **options: Any) -> None:
    """A pattern model, from the consensus ROIs of the collection DATA.

    Prints its cross-validated accuracy and confusion matrix beside the starter model's on the same ROIs.
    """
    if depth and method != "cnn":
        raise lc.LungCADError("Only the CNN has a depth. Add --method cnn, or drop --depth.")
    if out.resolve() == data.resolve() or out.suffix.lower() == ".lungcad":
        raise lc.LungCADError("--out names a collection, which the model would replace. Give a .safetensors file.")
    check_output_file(out, overwrite)
    rois, source = load_rois(data)
    options |= ({"depth": depth} if depth else {}) | ({} if source == COLLECTION else {"credits": (source,)})
    from lungcad_core.ild.paper.training import train_pattern_model

    with show_progress_bar() as progress:
        card = train_pattern_model(rois, out, method, progress=progress, **options)
    report = card.settings["cross_validation"]
    if as_json:
        print_json(asdict(card) | {"cross_validation": report})
        return
    print_card(card)
    for key, title in (("model", "This model, cross-validated"), ("starter", "The starter model")):
        if report[key]:
            click.secho(f"{title}: true classes in rows", bold=True)
            rows = zip(report["classes"], report[key]["confusion"], strict=True)
            print_table(["", *report["classes"]], [[name, *counts] for name, counts in rows])
            click.echo()
    print_notes(report["notes"])
    if verdict := report.get("verdict"):
        click.secho(verdict["message"], bold=True)
