import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import grounding
from grounding.data import duplicates
from grounding.data.preparation import prepare
from grounding_datasets.nouns import words_of
from grounding_datasets.shards import open_shards
from grounding_datasets.world import World
from grounding_eval.leaks import LeakAudit
from grounding_eval.questions import Question, Task, continuations
from grounding_eval.tasks import load_tasks
from helpers import SMALL_WORLD, find, write_tar


def probe(*objects, answer):
    return Question(" ".join(objects), "c", (answer,), (("", answer),), objects=objects, answer_words=(answer,))


PROBES = Task(
    "probes",
    [
        probe("polar bear", answer="white"),
        probe("cherry", answer="red"),
        probe("stone", answer="grey"),
        probe("ant", "bus", answer="larger"),
    ],
)
OTHER = Task(
    "other",
    [Question(text[0], "c", ("x",), continuations(text, "x")) for text in ("a b c d e f g h i", "j k l m n o p q")],
)


def test_mentions_statements_and_overlap():
    audit = LeakAudit([PROBES, OTHER])
    texts = ["White polar bears!", "a white bear, polar", "cherries on a shredded cake", "GRAY stones", "a larger bus"]
    audit.read([*texts, "Buses are larger than ants", "B, c d e f g h I.", "j k l m n o p"])
    probes, other = audit.findings()
    assert probes["counts"] == {"polar bear": [1, 1], "cherry": [1, 0], "stone": [1, 1], "ant bus": [1, 1]}
    assert other["overlapping"] == ["a"]
    assert [q.subset for q in audit.tasks_with_subsets()[0].questions] == ["stated", "unstated", "stated", "stated"]


def test_short_questions_are_matched_whole():
    questions = [
        Question(text, text, ("red",), continuations(text, ["red"])) for text in ("a tomato is", "a bus is", "x")
    ]
    audit = LeakAudit([Task("short", questions)])
    texts = ["Look, a tomato is RED today.", "a bus is not red", "a bus is", "x red"]
    audit.read(texts)
    assert audit.findings() == [{"task": "short", "items": 3, "overlapping": ["a tomato is"], "unchecked": 1}]
    assert list(map(audit.gives_an_item_away, texts)) == [True, False, False, False]


@pytest.mark.parametrize(("nouns", "pictured"), [(["ants", "bus"], True), (["ant"], None), (["cherry"], False)])
def test_a_pair_is_pictured_or_not_only_as_a_whole(nouns, pictured):
    assert LeakAudit([PROBES]).tasks_with_subsets(nouns)[0].questions[-1].pictured is pictured


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def shards_of(path, images):
    members = [member for n, image in enumerate(images) for member in ((f"{n}.jpg", image), (f"{n}.txt", "a caption"))]
    return open_shards([str(write_tar(path, members))])


def test_shared_images_are_found_after_resizing_and_told_apart_by_color(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 6, 9, 3), np.uint8)
    photos = [Image.fromarray(each).resize((180, 120), Image.Resampling.BICUBIC) for each in pixels]
    flat = [Image.new("RGB", (40, 40), color) for color in ("red", "black", "blue", (12, 12, 12))]
    train = shards_of(tmp_path / "train.tar", [encoded(image, "PNG") for image in photos[:10] + flat[:2]])
    copies = [encoded(image.resize((72, 48)), quality=70) for image in photos[:10] + flat[:1]]
    others = list(map(encoded, photos[10:] + flat[2:] + [image.convert("L") for image in photos[:5]]))
    held_out = shards_of(tmp_path / "test.tar", [encoded(photos[0], "PNG"), *copies, copies[0], *others])
    for _ in range(2):
        same, copied = duplicates.find_shared(held_out, train)
        assert (np.flatnonzero(same).tolist(), np.flatnonzero(copied).tolist()) == ([0], list(range(1, 13)))
        monkeypatch.setattr(duplicates.imagehash, "phash", None)  # The second time, they are cached.


def test_scenes_of_the_planted_world_are_not_taken_for_copies():
    test, train = (open_shards([str(World(0, 48, 8).shards(name))]) for name in ("test", "train"))
    assert not np.any(duplicates.find_shared(test, train))


@pytest.mark.parametrize(
    "pair",
    [
        "tomato tomatoes",
        "glass glasses",
        "cookie cookies",
        "horse horses",
        "peach peaches",
        "leaf leaves",
        "shoe shoes",
        "toy toys",
        "axe axes",
        "canoe canoes",
    ],
)
def test_plurals(pair):
    assert len(set(words_of(pair))) == 1


def test_every_built_in_probe_names_its_objects_and_can_be_audited(shared_data):
    audit = LeakAudit(load_tasks(["visual", "vec", "spatial_commonsense", "relative_size"]))
    for question in (question for task in audit.tasks for question in task.questions):
        assert question.cluster and all(question.objects) and "None" not in str(question.requests)
    audit.read(["black headphones"])
    assert find(audit.findings(), task="coda")["stated"] == 1


def test_memory_does_not_grow_with_the_corpus():
    def peak(count):
        audit = LeakAudit([PROBES, OTHER])
        tracemalloc.start()
        audit.read(f"the red cherry number {n % 100} and {n // 100 % 100} is in a long caption" for n in range(count))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert audit.statements["probes", "cherry"] == count
        return most

    assert peak(3000) + 100_000 > peak(15_000)


def test_the_audit_finds_what_the_world_planted_and_the_filter_removes_it():
    overrides = SMALL_WORLD | {"world.images_per_noun": 40, "eval.tasks": ["world_color"]}
    whole, filtered = (
        prepare(grounding.load_config(overrides=overrides | {"data.drop_stating": drop})) for drop in (False, True)
    )
    (planted,) = load_tasks(["world_color"], world=World(0, 48))
    assert whole.tasks[0].questions == [replace(question, pictured=True) for question in planted.questions]
    assert find(filtered.record["leaks"], task="world_color")["stated"] == 0
    stating = sum(
        any(color in text.split() for color in whole.tasks[0].questions[0].choices)
        for text in whole.train.pooled.all_captions()
    )
    assert filtered.record["dropped_captions"] == len(whole.train.pooled) - len(filtered.train.pooled) == stating > 0
