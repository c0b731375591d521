"""The fields of the JSON records in study and run folders. Those that are not required are missing from some."""

from typing import Any, NotRequired, Required, TypedDict


class SplitRecord(TypedDict, total=False):
    shards: int
    samples: int
    captions: int
    skipped: int
    skipped_examples: list[str]
    also_in_train: int
    resized_copies: int
    plans: list[str]


class VisionRecord(TypedDict):
    text_supervised: bool
    weights: str | None  # a hash; None for a new tower
    test_weights: NotRequired[str]


class Inputs(TypedDict, total=False):
    """`inputs.json`: what a study or a run was given. A sweep has only the first two fields."""

    format: int
    digests: Required[dict[str, str | None]]  # of the data, the tasks and the towers
    data: dict[str, SplitRecord]
    vision: VisionRecord | None
    versions: dict[str, str]  # of Python and the libraries
    # Only in a study:
    dropped_captions: int
    leaks: list[dict[str, Any]]
    examples: list[dict[str, str]]


class Training(TypedDict, total=False):
    """`model/training.json`: what a run did."""

    format: int
    initial_weights: str
    device: str
    precision: str
    torch: str
    base: str | None  # where the pretrained LM was, if the run holds only its changes
    losses: dict[str, float]  # those that the joint stage trained on
    parameters: int
    step: int
    tokens: int
    tokens_digest: str
    lm_digest: str
    sentences_digest: str
    seconds: float
    step_flops: float
    # Only with test data:
    caption_loss: dict[str, float]
    retrieval: dict[str, Any]


class TrainedRun(Inputs, Training):
    """Both records of a run."""
