import tracemalloc

import pytest

import grounding
from grounding.data.preparation import prepare
from grounding_datasets.world import World
from grounding_eval.leaks import LeakAudit, words_of
from grounding_eval.questions import Question, Task, continuations
from grounding_eval.tasks import load_tasks
from helpers import SMALL_WORLD, find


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
    assert whole.tasks == load_tasks(["world_color"], world=World(0, 48))
    assert find(filtered.record["leaks"], task="world_color")["stated"] == 0
    stating = sum(
        any(color in text.split() for color in whole.tasks[0].questions[0].choices)
        for text in whole.train.pooled.all_captions()
    )
    assert filtered.record["dropped_captions"] == len(whole.train.pooled) - len(filtered.train.pooled) == stating > 0
