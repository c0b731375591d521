"""A larger LM that has seen no images, whose soft labels an arm learns: would a bigger LM have taught the same?"""

from typing import Any

import torch
from torch import Tensor

from grounding.model.batch import Packing, TextBatch
from grounding_datasets.common.errors import UsageError
from grounding_encoders.output_layer import OutputLayer
from grounding_encoders.text import family_of, hidden_states


class FrozenLM:
    """An LM that only gives targets. It is not a module, so that it is never trained, sharded or saved."""

    def __init__(self, lm: Any) -> None:
        self.lm = lm.eval().requires_grad_(False)
        self.packing, self.output_layer = Packing.of(lm), OutputLayer(lm)

    @torch.no_grad()
    def predictors(self, text: TextBatch) -> Tensor:
        return text.predictors(text.unpacked(hidden_states(self.lm, **text.inputs())))


def require_like_student(name: str, teacher: Any, teacher_tokenizer: Any, student: Any, tokenizer: Any) -> None:
    if teacher_tokenizer.get_vocab() != tokenizer.get_vocab():
        raise UsageError(
            f"The teacher '{name}' has another vocabulary than the text tower ({len(teacher_tokenizer):,} and "
            f"{len(tokenizer):,} tokens), so its soft labels would name other tokens. Use a teacher with the same "
            "tokenizer, or give a new tower the teacher's as model.text.tokenizer."
        )
    families = family_of(teacher.config), family_of(student.config)
    if families[0] != families[1]:
        raise UsageError("The teacher is a {} LM and the text tower a {} one. Use one of its kind.".format(*families))
