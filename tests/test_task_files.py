import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grounding import GroundingError, UsageError
from grounding_eval.leaks import LeakAudit
from grounding_eval.tasks import load_tasks
from grounding_eval.tasks.custom import read_task_file
from helpers import write_rows

ITEMS = [("What melts?", ["ice", "rock", "sand"], 0), ("What floats?", ["lead", "iron", "cork"], 2)]


def write_csv(path, rows, header=True):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0])] * header + [list(row.values()) for row in rows])
    return path


def asked(task):
    return [(question.requests[0][0], list(question.choices), question.label) for question in task.questions]


def keyed(choices, keys):
    return [{"label": key, "text": choice} for key, choice in zip(keys, choices, strict=True)]


PUBLISHED = {
    "arc on the hub": lambda q, c, n: {
        "question": q,
        "choices": {"text": c, "label": list("ABC")},
        "answerKey": "ABC"[n],
    },
    "arc with digits": lambda q, c, n: {"question": q, "choices": keyed(c, "123"), "answerKey": "123"[n]},
    "openbookqa": lambda q, c, n: {"question_stem": q, "choices": keyed(c, "CBA"), "answerKey": "CBA"[n]},
    "mmlu on the hub": lambda q, c, n: {"question": q, "subject": "physics", "choices": c, "answer": n},
    "letters in columns": lambda q, c, n: {"Question": q, "C": c[2], "A": c[0], "B": c[1], "D": "", "Answer": "abc"[n]},
    "numbered columns": lambda q, c, n: {"goal": q, "sol1": c[0], "sol2": c[1], "sol3": c[2], "label": n},
    "text": lambda q, c, n: {"question": q, "options": c, "answer": c[n].title()},
    "mapping": lambda q, c, n: {"question": q, "options": dict(zip("ABC", c, strict=True)), "answer": "ABC"[n]},
}


@pytest.mark.parametrize("form", PUBLISHED)
@pytest.mark.parametrize(("name", "write"), [("t.jsonl", write_rows), ("t.csv", write_csv)])
def test_published_forms_ask_the_same(tmp_path, form, name, write):
    task = read_task_file(write(tmp_path / name, [PUBLISHED[form](*item) for item in ITEMS]))
    assert asked(task) == [(f"Question: {question}\nAnswer:", choices, label) for question, choices, label in ITEMS]


def test_nested_questions_headerless_mmlu_and_hellaswag(tmp_path):
    nested = [{"answerKey": "ABC"[n], "question": {"stem": q, "choices": keyed(c, "ABC")}} for q, c, n in ITEMS]
    assert asked(read_task_file(f"{write_rows(tmp_path / 't.jsonl', nested)}?context=stem")) == ITEMS
    endings = [{"ctx": q, "ctx_a": "x", "endings": c, "label": str(n), "split": "val"} for q, c, n in ITEMS]
    assert asked(read_task_file(write_rows(tmp_path / "t.jsonl", endings))) == ITEMS
    (tmp_path / "t.csv").write_text('"Two,\nplus two?",0,1,2,4,D\nOne?,1,2,3,4,A\n')
    assert asked(read_task_file(tmp_path / "t.csv")) == [
        ("Question: Two,\nplus two?\nAnswer:", list("0124"), 3),
        ("Question: One?\nAnswer:", list("1234"), 0),
    ]


@pytest.mark.parametrize(
    ("name", "file"),
    [("piqa", "piqa/valid.jsonl"), ("arc_easy", "arc_easy/test.jsonl")],
)
def test_a_published_file_asks_what_the_built_in_task_asks(shared_data, name, file):
    (built_in,), task = load_tasks([name]), read_task_file(shared_data / "text" / file)

    def words(question):
        return [question.requests[0][0].split(), question.choices[question.label].split()]

    assert list(map(words, task.questions)) == list(map(words, built_in.questions))


def test_other_columns_are_named_in_the_tasks_name(tmp_path):
    rows = [{"Lead in": q, "x": c[0], "y": c[1], "z": c[2], "right": n + 1} for q, c, n in ITEMS]
    path = write_csv(tmp_path / "mine.csv", rows)
    (task,) = load_tasks([f"{path}?context=Lead in&choices=x,y,z&label=right&labels=1:2"])
    assert (task.name, asked(task)) == ("mine:2", ITEMS)
    with pytest.raises(GroundingError, match=r"FILE\?context="):
        read_task_file(path)
    with pytest.raises(UsageError, match="Did you mean 'context'"):
        read_task_file(f"{path}?contxt=x")


@pytest.mark.parametrize(
    ("rows", "option", "labels"),
    [
        ([("a|b|c", 1), ("a|b|c", 2)], "labels=0", [1, 2]),
        ([("a|b|c", 1), ("a|b|c", 2)], "labels=1", [0, 1]),
        ([("a|b", 1), ("a|b", 2)], "labels=1", [0, 1]),
        ([("O|A|B", "A"), ("O|A|B", "B")], "labels=text", [1, 2]),
        ([("1|0", 0), ("1|0", 1)], "labels=text", [1, 0]),
    ],
)
def test_ambiguous_labels_are_refused_with_the_option_that_settles_them(tmp_path, rows, option, labels):
    path = write_csv(tmp_path / "t.csv", [{"context": "x", "choices": c, "answer": label} for c, label in rows])
    with pytest.raises(GroundingError, match=option):
        read_task_file(path)
    assert [question.label for question in read_task_file(f"{path}?{option}").questions] == labels


def test_two_columns_for_one_role_are_refused(tmp_path):
    path = write_rows(tmp_path / "t.jsonl", [{"ctx": "x", "choices": ["a", "b"], "answer": 0, "gold": 1}])
    with pytest.raises(GroundingError, match=r"\?label=answer"):
        read_task_file(path)


def test_an_empty_question_is_refused(tmp_path):
    with pytest.raises(GroundingError, match="line 1: the question is empty"):
        read_task_file(write_rows(tmp_path / "t.jsonl", [{"question": " ", "choices": ["a", "b"], "answer": 0}]))


def test_a_repeated_choice_is_asked_once(tmp_path):
    rows = [{"context": "Snow is", "choices": ["red", "white", "red", "hot"], "label": label} for label in (0, 2, 3)]
    task = read_task_file(write_rows(tmp_path / "t.jsonl", rows))
    assert asked(task) == [("Snow is", ["red", "white", "hot"], label) for label in (0, 0, 2)]


def test_a_plain_file_keeps_the_digest_that_0_2_0_gave_it(tmp_path):
    rows = [
        {"context": "One and one", "question": "?", "choices": [2, 1, 0], "label": 0, "answer": "b", "object": "sum"},
        {"context": "Ice is", "question": "?", "choices": "1|0", "label": "1,0", "object": "ice", "cluster": "Cold"},
    ]
    assert read_task_file(write_rows(tmp_path / "t.jsonl", rows)).digest == "497ee240bad325f03614"


def test_objects_make_a_probe_and_train_rows_are_kept_apart(tmp_path):
    lines = ["context,choices,label,object,answer_words,split", "Snow is,white|red,0,snow,,test"]
    lines += ["Ash is,red|gray,1,ash,gray|silver,", "Coal is,black|red,0,coal,,", "Salt is,white|red,0,salt,,Train"]
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    task = read_task_file(path)
    audit = LeakAudit([task])
    audit.read(["white snow", "silver ash", "red coal"])
    assert [question.subset for question in audit.tasks_with_subsets()[0].questions] == ["stated", "stated", "unstated"]
    assert [question.objects for question in task.train] == [("salt",)]
    assert read_task_file(f"{path}?cluster=object").questions[0].cluster == "snow"
    path.write_text("\n".join([*lines, "Tar is,black|red,0,,,"]))
    with pytest.raises(GroundingError, match="line 6: the object is missing"):
        read_task_file(path)
    assert len(read_task_file(f"{path}?objects=&split=").questions) == 5


NAMES = st.sampled_from(["context", "question", "choices", "label", "text", "stem", "a", "b", "answer", "object"])
VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "a", "a|b", "[", "{'a'", "B"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_row_is_a_sound_question_or_a_clear_error(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(json.dumps({"context": "x", "choices": ["a", "b"], "label": 0} | changes))
    try:
        (question,) = read_task_file(path).questions
    except GroundingError as error:
        assert "any.jsonl" in str(error)
    else:
        assert 0 <= question.label < len(question.choices) == len(set(question.choices)) > 1
