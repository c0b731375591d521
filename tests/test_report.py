import base64
import csv
import io
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
import yaml
from markdown_it import MarkdownIt
from PIL import Image

import grounding
from grounding.reporting import table
from helpers import SMALL_WORLD, find, picture, read_rows, write_rows, write_tar

NASTY = [
    "</script><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">",
    "=1+1",
    r"\input{x}",
]
UNCLEAR_GAIN = {"right_image": 2, "wrong_image": 2.1, "image_gain": 0.1, "image_gain_low": -0.1, "image_gain_high": 0.3}
NASTY_NAME = r"=1+1 <script> \input $x^$ [a](b)"


@pytest.fixture(scope="module")
def nasty_study(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("nasty")
    members = [m for n in range(12) for m in ((f"{n}.jpg", picture(n)), (f"{n}.txt", NASTY[n % 3]))]
    items = [{"context": f"{NASTY[n % 3]} {n}", "choices": NASTY, "label": n // 3 % 3} for n in range(30)]
    overrides = SMALL_WORLD | {
        "seeds": [0],
        "data": {"train": str(write_tar(folder / "s.tar", members))},
        "verdict": {},
    }
    overrides["eval.tasks"] = [str(write_rows(folder / f"{NASTY_NAME}.jsonl", items))]
    grounding.run_study(out=folder / "study", overrides=overrides)
    # So that every item is listed as fixed.
    for arm in ("text", "shuffled", "grounded"):
        path = folder / "study/runs" / arm / "0/scores.jsonl"
        write_rows(path, [row | {"correct": arm == "grounded"} for row in read_rows(path)])
    grounding.report(folder / "study")
    return folder / "study"


@pytest.fixture
def copy(study, tmp_path, monkeypatch):
    """The study without its weights. Its reports draw no figures, which take most of the time."""
    monkeypatch.setattr("grounding.reporting.figures.draw_all", lambda *_: {})
    return shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("*.safetensors"))


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_configs(study, change):
    for path in study.rglob("config.yaml"):
        values = yaml.safe_load(path.read_text())
        change(values)
        path.write_text(yaml.safe_dump(values, sort_keys=False))


def set_answers(study, arm, correct):
    for path in (study / "runs" / arm).glob("*/scores.jsonl"):
        write_rows(path, [row | {"correct": correct} for row in read_rows(path)])


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def test_the_page_works_offline_and_its_search_filters_the_items(study, browser):
    page, fetched = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((study / "report.html").as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [(study / "report.html").as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 15
    with (study / "tables/items.csv").open() as file:
        expected = [
            row["text"]
            for row in csv.DictReader(file)
            if (row["task"], row["subset"], row["change"]) == ("world_color", "unstated", "fixed")
        ]
    page.fill("#search", "Unstated world_color FIXED")
    assert page.locator("#items tbody td:nth-child(5)").all_inner_texts() == expected != []
    page.fill("#search", "no such thing")
    assert page.inner_text("#found") == "Showing 0 of 0 items"


def test_users_text_stays_text_in_the_page(nasty_study, browser):
    page = browser.new_page()
    page.goto((nasty_study / "report.html").as_uri())
    assert set(page.locator("figcaption").all_inner_texts()) == set(NASTY)
    assert set(page.locator("#items tbody td:nth-child(6)").all_inner_texts()) == set(NASTY)
    assert NASTY_NAME in page.inner_text(".answer") and page.locator("script").count() == 2 and page.title() != "ran"


def test_users_text_stays_text_in_the_other_outputs(nasty_study):
    for path in (nasty_study / "tables").glob("*.csv"):
        with path.open() as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert f"'{NASTY_NAME}" in cells and not any(cell.startswith("=") for cell in cells)
    latex = (nasty_study / "tables/results.tex").read_text()
    assert r"\textbackslash{}input \$x\textasciicircum{}\$" in latex and r"\input" not in latex
    html = MarkdownIt("commonmark").enable("table").render((nasty_study / "report.md").read_text())
    assert r"=1+1 &lt;script&gt; \input $x^$ [a](b)</td>" in html and "<script" not in html and "<a " not in html
    assert NASTY_NAME in list(ElementTree.parse(nasty_study / "figures/contrasts.svg").getroot().itertext())
    assert (nasty_study / "figures/contrasts.pdf").read_bytes().startswith(b"%PDF")


def test_the_report_is_rebuilt_from_stored_scores_alone(study, tmp_path):
    copy = shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("*.safetensors", "report.*"))
    grounding.report(copy)
    assert all((copy / name).read_text() == (study / name).read_text() for name in ("report.json", "report.html"))
    (copy / "runs/text/1/scores.json").unlink()
    partial = grounding.report(copy)
    assert partial["seeds"] == 1 and any("[1] have not finished" in note for note in partial["notes"])


@pytest.mark.parametrize(
    ("change", "check", "status"),
    [
        ({"initial_weights": "other"}, "Matched arms", "fail"),
        ({"tokens_digest": "other"}, "Matched arms", "fail"),
        ({"precision": "bfloat16"}, "Matched hardware", "warning"),
        ({"caption_loss": {"right_image": 2, "wrong_image": 2, "no_image": 2}}, "Image use", "warning"),
        ({"caption_loss": UNCLEAR_GAIN}, "Image use", "warning"),
    ],
)
def test_the_audit_notices_what_the_runs_recorded(copy, change, check, status):
    assert all(
        row["status"] == "pass"
        for row in json.loads((copy / "report.json").read_text())["audits"]
        if row["check"] == check
    )
    record = copy / "runs/grounded/1/model/training.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    report = grounding.report(copy)
    assert find(report["audits"], check=check)["status"] == status
    assert ("not matched" in report["answer"]) == (status == "fail")


def test_a_failed_audit_takes_the_verdict_from_every_output(copy):
    def outputs():
        grounding.report(copy)
        names = ("tables/results.tex", "tables/contrasts.csv", "report.md")
        return [bool(re.search(r"[&,|] ?helps", (copy / name).read_text())) for name in names]

    for arm in ("text", "shuffled", "grounded"):
        set_answers(copy, arm, arm == "grounded")
    assert outputs() == [True] * 3
    change_json(copy / "runs/text/0/model/training.json", tokens_digest="other")
    assert outputs() == [False] * 3


def test_a_run_of_another_config_is_refused(copy):
    (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace("steps: 120", "steps: 600"))
    with pytest.raises(grounding.GroundingError, match=r"train\.steps"):
        grounding.report(copy)


def test_a_collapsed_loss_is_in_the_answer(copy):
    assert find(grounding.report(copy)["audits"], check="Contrastive loss")["status"] == "pass"
    set_answers(copy, "grounded", False)
    path = copy / "runs/grounded/1/metrics.jsonl"
    write_rows(path, [row | {"contrastive": 1.99, "contrastive/chance": 2.0} for row in read_rows(path)])
    report = grounding.report(copy)
    assert find(report["audits"], check="Contrastive loss")["status"] == "warning"
    assert report["verdict"] == "inconclusive" and "collapsed" in report["answer"]


def test_the_answer_names_a_part_of_a_task_and_a_subset_at_chance(copy):
    for path in copy.glob("runs/*/*/scores.json"):
        tasks = json.loads(path.read_text())["tasks"]
        change_json(path, tasks=tasks | {"world_color": tasks["world_color"] | {"whole_items": 1000}})
    for path in copy.glob("runs/grounded/*/scores.jsonl"):
        write_rows(path, [row | {"correct": row["subset"] == "stated"} for row in read_rows(path)])
    report = grounding.report(copy)
    assert "48 of the task's 1,000 items" in report["answer"]
    warnings = [row["detail"] for row in report["audits"] if (row["check"], row["status"]) == ("At chance", "warning")]
    assert any(detail.startswith("grounded") and "unstated items of world_color" in detail for detail in warnings)


def test_damage_to_a_pretrained_model_is_reported(copy):
    def statuses():
        report = grounding.report(copy)
        return report, [
            find(report["audits"], check=f"Harm to {to}")["status"] for to in ("perplexity", "general tasks")
        ]

    # The shuffled arm becomes an untouched model that knows as much as the grounded arm.
    def untouched(values):
        values["model"]["text"] |= {"name": "some/model", "config": None}
        if "shuffled" in values["arms"]:
            values["arms"]["shuffled"]["trained"] = False
        if len(values["arms"]) > 1:
            values["arms"]["grounded"]["controls"] = ["text"]

    change_configs(copy, untouched)
    for arm in ("text", "shuffled", "grounded"):
        set_answers(copy, arm, arm != "text")
    report, found = statuses()
    assert found == ["not checked"] * 2
    assert (report["verdict"], report["against_best"]["control"]) == ("inconclusive", "shuffled")
    assert "not the untouched model" in report["answer"]

    change_json(copy / "inputs.json", leaks=[])  # No task is a probe now.
    for rise, status in ((1.019, "pass"), (1.021, "warning")):
        for path in copy.glob("runs/*/*/scores.json"):
            tasks = json.loads(path.read_text())["tasks"]
            tasks["world_size"]["word_perplexity"] = 50 if "shuffled" in path.parts else 50 * rise
            change_json(path, tasks=tasks)
        assert statuses()[1] == [status, "warning"]


def test_the_report_gives_away_no_secret_home_or_comment(copy, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    inputs, jpeg = json.loads((copy / "inputs.json").read_text()), io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG", comment=b"PRIVATE")
    inputs["examples"] = [{"caption": "my house", "jpeg": base64.b64encode(jpeg.getvalue()).decode()}]
    inputs["data"]["train"]["skipped_examples"] = ["https://me:PRIVATE@example.invalid/a.tar?signature=PRIVATE"]
    inputs["data"]["train"]["plans"] = ["Captions from /home/someone/photos.csv"]
    change_json(copy / "inputs.json", **inputs)
    grounding.report(copy)
    page = (copy / "report.html").read_text()
    assert "Captions from ~/photos.csv" in page
    assert not re.search(
        "PRIVATE|someone", page + (copy / "report.json").read_text() + (copy / "report.md").read_text()
    )
    (shown,) = re.findall(r'image/jpeg;base64,([^"]+)', page)
    assert b"PRIVATE" not in base64.b64decode(shown)
    grounding.report(copy, photos=False)
    assert not re.search("image/jpeg|my house", (copy / "report.html").read_text())


def test_damaged_questions_cost_only_the_items_text(copy):
    before = json.loads((copy / "report.json").read_text())
    (copy / "questions.jsonl").write_text('{"task": "world_co')
    report = grounding.report(copy)
    assert report["contrasts"] == before["contrasts"] and "questions.jsonl is damaged" in report["notes"][-1]


def test_a_folder_that_is_no_study_is_left_alone(study, tmp_path):
    files = {"config.yaml": (study / "config.yaml").read_text(), "inputs.json": '{"format": 1}', "report.md": "mine"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for folder in (tmp_path, study / "runs/text/0"):
        with pytest.raises(grounding.GroundingError):
            grounding.report(folder)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
    assert not (study / "runs/text/0/report.json").exists()


def test_the_table_lines_up_studies_runs_and_other_scores(study, tmp_path):
    rows = [row for row in read_rows(study / "runs/text/0/scores.jsonl") if row["task"] == "world_color"]
    other = write_rows(tmp_path / "other/scores.jsonl", [row | {"subset": "stated"} for row in rows]).parent
    (other / "scores.json").write_text(json.dumps({"format": 1, "model": NASTY_NAME}))
    result = table([study, study / "runs/text/0", other], out=tmp_path / "table")
    scores = [row for row in result["scores"] if row["task"] == "world_color"]
    reported = json.loads((study / "report.json").read_text())["scores"]
    means = [row["mean"] for row in reported if (row["task"], row["subset"]) == ("world_color", "all")]
    assert [row["mean"] for row in scores] == pytest.approx(means + [sum(r["correct"] for r in rows) / len(rows)] * 2)
    assert all(row["low"] < row["mean"] < row["high"] for row in scores) and len(result["scores"]) == 4 * 6 + 1
    html, latex, cells = ((tmp_path / f"table/table.{suffix}").read_text() for suffix in ("html", "tex", "csv"))
    assert "<script" not in html and r"\input" not in latex and f"'{NASTY_NAME}" in cells
    with pytest.raises(grounding.GroundingError, match="overwritten"):
        table(study, out=tmp_path / "table")
    write_rows(other / "scores.jsonl", [row | {"question": "other"} for row in rows])
    with pytest.raises(grounding.GroundingError, match="other wording"):
        table([study, other], out=tmp_path / "refused")


def test_a_later_format_is_refused(study, tmp_path):
    record = shutil.copytree(study, tmp_path / "study") / "inputs.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(grounding.GroundingError, match="Upgrade"):
        grounding.report(record.parent)
