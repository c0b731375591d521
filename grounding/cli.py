"""The command line. Each command is a thin call of a public function, imported only when it runs."""

import gc
import io
import json
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import grounding
from grounding import terminal
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.logs import log_to_stderr
from grounding_datasets.common.process import take_over_process
from grounding_datasets.common.progress import launched_rank
from grounding_datasets.common.secrets import without_secrets

app = typer.Typer(
    help="Does seeing images make a language model better at text-only physical commonsense?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Out = Annotated[Path, Option(help="The folder to write.", metavar="DIR")]
ConfigName = Annotated[str, Argument(help="A YAML file or a shipped config.")]
Overrides = Annotated[list[str] | None, Option("--set", help="Change a config key.", metavar="KEY=VALUE")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
ShardPatterns = Annotated[list[str], Argument(help="Files, folders, globs, brace patterns or URLs.")]
Precision = Annotated[str, Option(help="auto (bf16 where the hardware has it), fp32 or bf16.")]
SeeingModel = Annotated[str, Argument(help="A run, an open_clip model (hf-hub:ID or a folder), or a CLIP or SigLIP.")]
Images = Annotated[list[str], Argument(help="Images, folders, shards or patterns.")]
SplitName = Annotated[str | None, Option(help="The split to take, where the source has several. A+B takes both.")]
LabelColumn = Annotated[str | None, Option(help="The labels' column, or 'folder' for the folders' names.")]
Metric = Annotated[str, Option(help="acc, acc_norm, acc_prior or acc_paired.")]
CaptionField = Annotated[str | None, Option(help="The JSON field that holds the caption.")]


def _perform(action: Callable[[], Any], view: Callable[[Any], None], as_json: bool) -> Any:
    """Run a command, and show its result with `view` or as JSON. Nothing else reaches standard output."""
    try:
        with redirect_stdout(sys.stderr):
            result = action()
    except (GroundingError, OSError) as error:
        message = str(error) if isinstance(error, GroundingError) else f"{error}. Check the path and the free space."
        message = without_secrets(message)
        print(f"Error: {message}", file=sys.stderr)
        if as_json and not launched_rank()[0]:
            print(json.dumps({"error": message}))
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from error
    if launched_rank()[0]:
        return result  # Under torchrun, the first process speaks for all.
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        view(result)
    return result


@app.command()
def run(
    config: Annotated[str | None, Argument(help="A YAML file or a shipped config. Default: the planted world.")] = None,
    out: Annotated[Path | None, Option(help="The study's folder.", metavar="DIR")] = None,
    overrides: Overrides = None,
    only: Annotated[str | None, Option(help="Make just these runs.", metavar="ARM[/SEED]")] = None,
    plan: Annotated[bool, Option("--plan", help="Only estimate runs, time, disk and detectable effect.")] = False,
    as_json: Json = False,
) -> None:
    """Run a whole study and give its verdict. Run again, it resumes."""
    if plan:
        _perform(lambda: grounding.plan(config, overrides=overrides or ()), terminal.plan, as_json)
    elif out is None:
        raise typer.BadParameter("give the folder to write.", param_hint="--out")
    else:
        _perform(
            lambda: grounding.run_study(config, out=out, overrides=overrides or (), only=only), terminal.study, as_json
        )


@app.command()
def prepare(config: ConfigName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Download, pack, check and cache everything that comes before training."""
    _perform(lambda: grounding.prepare(config, overrides=overrides or ()), terminal.prepared, as_json)


@app.command()
def train(
    config: ConfigName,
    out: Out,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Train and score one model."""
    _perform(lambda: grounding.train(config, out=out, overrides=overrides or ()), terminal.trained, as_json)


@app.command("eval")
def evaluate(
    model: Annotated[str, Argument(help="A run folder, a model folder or a hub id.")],
    task: Annotated[
        list[str], Option(help="Tasks, groups or files. Add :answers_only or :random_labels for a control.")
    ],
    out: Out,
    limit: Annotated[int | None, Option(help="Draw this many items from the whole of each task.", metavar="N")] = None,
    shots: Annotated[int, Option(help="Worked examples before each question.", metavar="K")] = 0,
    seed: Annotated[int, Option(help="Draws the worked examples and the items of --limit.")] = 0,
    device: Device = "auto",
    plain: Annotated[bool, Option("--plain", help="Score each sequence alone, to check the fast path.")] = False,
    readout: Annotated[
        list[str] | None, Option(help="For a run, also answer probes by similarity or imagination.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a language model on text-only tasks."""
    options: dict[str, Any] = {"limit": limit, "shots": shots, "seed": seed, "device": device, "plain": plain}
    _perform(
        lambda: grounding.evaluate(model, task, out=out, readouts=readout or (), **options), terminal.evaluated, as_json
    )


@app.command()
def compare(
    arm: Annotated[list[Path], Option(help="Folders that hold scores.jsonl, one for each seed.")],
    control: Annotated[list[Path], Option(help="The same for the control.")],
    primary: Annotated[str | None, Option(help="The task that is not Holm-corrected.")] = None,
    subset: Annotated[str, Option(help="The primary task's part that decides, such as unstated.")] = "all",
    metric: Metric = "acc",
    margin: Annotated[float, Option(help="A smaller difference in accuracy counts as no effect.")] = 0.02,
    as_json: Json = False,
) -> None:
    """Give the verdict from stored scores."""
    options: dict[str, Any] = {"primary": primary, "subset": subset, "metric": metric, "margin": margin}
    _perform(lambda: grounding.compare(arm, control, **options), terminal.compared, as_json)


@app.command()
def table(
    dirs: Annotated[list[Path], Argument(help="Folders that eval wrote, runs or studies.")],
    out: Out,
    metric: Metric = "acc",
    as_json: Json = False,
) -> None:
    """Put many models' scores side by side."""
    _perform(lambda: grounding.table(dirs, out=out, metric=metric), terminal.tabled, as_json)


@app.command()
def report(
    study: Annotated[Path, Argument(help="A study's folder.")],
    photos: Annotated[bool, Option(help="Show some of the training pairs.")] = True,
    as_json: Json = False,
) -> None:
    """Rebuild a study's report from its stored scores."""
    _perform(lambda: grounding.report(study, photos=photos), terminal.study, as_json)


@app.command()
def ablate(
    study: Annotated[Path, Argument(help="A study's folder.")],
    out: Out,
    part: Annotated[list[str] | None, Option(help="embeddings, layers or heads. Default: all three.")] = None,
    task: Annotated[str | None, Option(help="One of the study's tasks. Default: the primary one.")] = None,
    arm: Annotated[str | None, Option(help="Default: the arm that the study's answer is about.")] = None,
    control: Annotated[str | None, Option(help="Default: that arm's first control.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Switch off heads or layers, or put back the control's embeddings, and draw where the gain lives."""
    options: dict[str, Any] = {"task": task, "arm": arm, "control": control, "device": device}
    _perform(lambda: grounding.ablate(study, out=out, parts=part or (), **options), terminal.ablated, as_json)


@app.command()
def pack(
    source: Annotated[str, Argument(help="A folder of images, a file of captions or labels, or hf:// Parquet.")],
    out: Out,
    images: Annotated[Path | None, Option(help="The images' folder, if not beside the source.")] = None,
    only: Annotated[Path | None, Option(help="A file that lists the images to take, one a line.")] = None,
    split: SplitName = None,
    size: Annotated[int | None, Option(help="Shrink each image's shorter side to this.", metavar="PX")] = None,
    image_column: str | None = None,
    caption_column: Annotated[str | None, Option(help="The captions' column, or their files' suffix.")] = None,
    label_column: LabelColumn = None,
    template: Annotated[list[str] | None, Option(help="Makes a caption from a label: 'a photo of the {}'.")] = None,
    as_json: Json = False,
) -> None:
    """Make WebDataset shards."""
    options: dict[str, Any] = {
        "images": images,
        "only": only,
        "split": split,
        "size": size,
        "templates": template or (),
    }
    options |= {"image_column": image_column, "caption_column": caption_column, "label_column": label_column}
    _perform(lambda: grounding.pack(source, out, **options), terminal.packed, as_json)


@app.command()
def check(
    shards: ShardPatterns,
    split: SplitName = None,
    caption_field: CaptionField = None,
    tokenizer: Annotated[str | None, Option(help="The model whose tokens to count. Default: count words.")] = None,
    max_tokens: Annotated[int, Option(help="The length at which captions will be cut.")] = 64,
    size: Annotated[int, Option(help="The image size for the contact sheet.", metavar="PX")] = 224,
    sheet: Annotated[Path | None, Option(help="Where to save the contact sheet. Default: the cache.")] = None,
    as_json: Json = False,
) -> None:
    """Audit shards or unpacked data. Exits with 1 if there are problems."""
    options: dict[str, Any] = {"caption_field": caption_field, "tokenizer": tokenizer, "max_tokens": max_tokens}
    options |= {"split": split, "size": size, "sheet": sheet}
    if _perform(lambda: grounding.check(shards, **options), terminal.checked, as_json)["problems"]:
        raise typer.Exit(1)


@app.command()
def retrieval(
    model: SeeingModel,
    shards: ShardPatterns,
    split: SplitName = None,
    caption_field: CaptionField = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Measure Recall@1, 5 and 10 and the median rank, in both directions."""
    options: dict[str, Any] = {"caption_field": caption_field, "device": device, "precision": precision}
    _perform(lambda: grounding.retrieval(model, shards, split=split, **options), terminal.recall, as_json)


@app.command()
def index(
    model: SeeingModel,
    images: Images,
    out: Out,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Embed images for search. Run again, it adds what is new."""
    _perform(
        lambda: grounding.index(model, images, out=out, device=device, precision=precision), terminal.indexed, as_json
    )


@app.command()
def search(
    index: Annotated[Path, Argument(help="A folder that `grounding index` made.")],
    text: Annotated[str | None, Argument(help="What to look for.")] = None,
    image: Annotated[Path | None, Option(help="In place of a text, an image to find the like of.")] = None,
    top: Annotated[int, Option(help="The number of results.", metavar="N")] = 10,
    html: Annotated[Path | None, Option(help="Also write a gallery.", metavar="FILE")] = None,
    model: Annotated[str | None, Option(help="The index's model, if it has moved.")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Find the indexed images nearest to a text or an image."""
    options: dict[str, Any] = {"top": top, "html": html, "model": model, "device": device, "precision": precision}
    _perform(lambda: grounding.search(index, text, image=image, **options), terminal.searched, as_json)


@app.command()
def classify(
    model: SeeingModel,
    images: Annotated[list[str] | None, Argument(help="Images, folders, shards or patterns.")] = None,
    names: Annotated[list[str] | None, Option("--class", help="Two or more classes.", metavar="NAME")] = None,
    classes: Annotated[Path | None, Option(help="A file with a class on each line.")] = None,
    labels: Annotated[str | None, Option(help="A table of labels, a folder for each class, or shards.")] = None,
    split: SplitName = None,
    label_column: LabelColumn = None,
    template: Annotated[list[str] | None, Option(help="Prompts to average, such as 'a photo of a {}.'")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Classify images zero-shot. With labels, give the accuracy."""
    if names and classes:
        raise typer.BadParameter("give either --class or --classes.")
    options: dict[str, Any] = {"labels": labels, "split": split, "templates": template or ()}
    options |= {"label_column": label_column, "device": device, "precision": precision}
    _perform(
        lambda: grounding.classify(model, images or (), classes or names or (), **options), terminal.classified, as_json
    )


@app.command()
def caption(
    run: Annotated[str, Argument(help="A run folder.")],
    images: Images,
    beams: Annotated[int, Option(help="Beam search of this width.")] = 1,
    temperature: Annotated[float, Option(help="Above 0, sample.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample among the likeliest tokens that together have this chance.")] = 1.0,
    max_tokens: Annotated[int | None, Option(help="Default: as long as the training captions could be.")] = None,
    seed: Annotated[int, Option(help="For sampling.")] = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Write a caption for each image."""
    options: dict[str, Any] = {"beams": beams, "temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
    options |= {"seed": seed, "device": device, "precision": precision}
    _perform(lambda: grounding.caption(run, images, **options), terminal.captioned, as_json)


@app.command()
def export(run: Annotated[Path, Argument(help="A run folder.")], out: Out, as_json: Json = False) -> None:
    """Save a run's text tower as a plain transformers folder."""
    _perform(lambda: grounding.export(run, out), terminal.exported, as_json)


@app.command()
def ask(
    models: Annotated[list[str], Argument(help="Studies, run folders, model folders or hub ids.")],
    question: Annotated[str | None, Option(help="The text that each choice continues. Asked for if absent.")] = None,
    choice: Annotated[list[str] | None, Option(help="Two or more choices. Asked for if absent.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """See each model's or arm's probabilities for your own question."""
    text = typer.prompt("Question", err=True) if question is None else question
    choices = choice or [part.strip() for part in typer.prompt("Choices, with | between them", err=True).split("|")]
    _perform(lambda: grounding.ask(models, text, choices, device=device), terminal.answers, as_json)


@app.command()
def tasks(as_json: Json = False) -> None:
    """List the built-in tasks."""
    _perform(lambda: {"tasks": grounding.list_tasks()}, terminal.task_list, as_json)


@app.command("config")
def shipped_config(
    name: Annotated[str | None, Argument(help="Without one, they are listed.")] = None, as_json: Json = False
) -> None:
    """Print a shipped config, to save and edit."""
    _perform(lambda: grounding.shipped_config(name), terminal.config, as_json)


def _repeat_list_options(arguments: list[str]) -> list[str]:
    """`--task a b` means `--task a --task b`, once the command has had its own argument."""
    spread = ["--arm", "--control"]
    if arguments[1:2] and not arguments[1].startswith("-"):
        spread += ["--task", "--choice", "--class", "--part"]
    result: list[str] = []
    for argument in arguments:
        if len(result) > 1 and result[-2] in spread and not argument.startswith("-"):
            result.append(result[-2])
        result.append(argument)
    return result


def main(arguments: list[str] | None = None) -> None:
    log_to_stderr(logging.ERROR if launched_rank()[0] else logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every terminal can show every caption.
    app(_repeat_list_options(sys.argv[1:] if arguments is None else arguments), prog_name="grounding")


def program() -> None:
    """`main`, in a process of its own."""
    take_over_process()
    try:
        main()
    finally:
        gc.freeze()  # Otherwise Python searches all of torch's objects for cycles as it exits.
