"""The last stage of every trained arm: instructions and their answers, with a loss on the answers alone."""

import torch

from grounding.batches import Batch, Step, TextBatch
from grounding.exercises import Exercise, target_count
from grounding.feeding import Feeder, share
from grounding_datasets.files import digest
from grounding_datasets.sampling import shuffled_range, stream_seed
from grounding_encoders.tokenization import added_start, encode_plain, end_token


class InstructionFeeder:
    """Each pass holds every pair once, in the next of the templates. Replay goes on."""

    def __init__(self, feeder: Feeder, first_step: int) -> None:
        assert feeder.config.instruct
        self.feeder, self.settings, self.first_step = feeder, feeder.config.instruct, first_step
        self.start = added_start(feeder.tokenizer)

    def step(self, number: int) -> Step:
        feeder, config, size = self.feeder, self.feeder.config, self.settings.batch_size
        exercises = self._exercises(number - self.first_step)
        # The same passages and dropout in an arm that had no say stage.
        number += config.train.steps + (config.say.steps if config.say else 0) - self.first_step
        passages = feeder.passages(number)
        inputs = [exercise.inputs for exercise in exercises + passages]
        step = Step(pairs=size, tokens=target_count(exercises + passages), digest=digest(inputs))
        for part, parts in feeder.own_parts():
            text = TextBatch.of(
                exercises[share(size, part, parts)], feeder.packing, feeder.put, target_count(exercises)
            )
            step.parts.append(feeder.completed(Batch(text, torch.empty(0), None), number, passages, part, parts))
        return step

    def _exercises(self, number: int) -> list[Exercise]:
        pairs, size, templates = self.feeder.prepared.instructions, self.settings.batch_size, self.settings.templates
        seed = stream_seed(self.feeder.config.seed, "instructions")
        prompts, answers = [], []
        for position, pair in enumerate(shuffled_range(number * size, (number + 1) * size, len(pairs), seed)):
            template = templates[(pair + (number * size + position) // len(pairs)) % len(templates)]
            prompt = template.replace("{instruction}", pairs[pair][0])
            prompts.append(prompt.rstrip(" "))
            answers.append(" " * (not prompt.endswith("\n")) + pairs[pair][1])
        return list(map(self._exercise, *(encode_plain(self.feeder.tokenizer, texts) for texts in (prompts, answers))))

    def _exercise(self, prompt: list[int], answer: list[int]) -> Exercise:
        """A long prompt is cut on the left, to half the room at least, and then the answer on the right."""
        room = self.settings.max_tokens - len(self.start) - 1
        prompt = prompt[-max(room // 2, room - len(answer)) :]
        tokens = [*self.start, *prompt, *answer, end_token(self.feeder.tokenizer)][: self.settings.max_tokens]
        return self.feeder.examiner.on_the_end(tokens, len(self.start + prompt))
