"""The last stage of every trained arm: instructions and their answers, with a loss on the answers alone."""

import torch

from grounding.data.loader import Loader, share
from grounding.model.batch import Batch, Step, TextBatch
from grounding.model.targets import Example, target_count
from grounding_datasets.common.files import digest
from grounding_datasets.sampling import shuffled_range, stream_seed
from grounding_encoders.tokenization import added_start, encode_plain, end_token


class InstructionLoader:
    """Each pass holds every pair once, in the next of the templates. Replay goes on."""

    def __init__(self, loader: Loader, first_step: int) -> None:
        assert loader.config.instruct
        self.loader, self.settings, self.first_step = loader, loader.config.instruct, first_step
        self.start = added_start(loader.tokenizer)

    def step(self, number: int) -> Step:
        loader, config, size = self.loader, self.loader.config, self.settings.batch_size
        examples = self._examples(number - self.first_step)
        # The same passages and dropout in an arm that had no say stage.
        number += config.train.steps + (config.say.steps if config.say else 0) - self.first_step
        passages = loader.passages(number)
        inputs = [example.inputs for example in examples + passages]
        step = Step(pairs=size, tokens=target_count(examples + passages), digest=digest(inputs))
        for part, parts in loader.own_parts():
            text = TextBatch.of(
                examples[share(size, part, parts)], loader.packing, loader.to_device, target_count(examples)
            )
            step.parts.append(loader.completed(Batch(text, torch.empty(0), None), number, passages, part, parts))
        return step

    def _examples(self, number: int) -> list[Example]:
        pairs, size, templates = self.loader.prepared.instructions, self.settings.batch_size, self.settings.templates
        seed = stream_seed(self.loader.config.seed, "instructions")
        prompts, answers = [], []
        for position, pair in enumerate(shuffled_range(number * size, (number + 1) * size, len(pairs), seed)):
            template = templates[(pair + (number * size + position) // len(pairs)) % len(templates)]
            prompt = template.replace("{instruction}", pairs[pair][0])
            prompts.append(prompt.rstrip(" "))
            answers.append(" " * (not prompt.endswith("\n")) + pairs[pair][1])
        return list(map(self._example, *(encode_plain(self.loader.tokenizer, texts) for texts in (prompts, answers))))

    def _example(self, prompt: list[int], answer: list[int]) -> Example:
        """A long prompt is cut on the left, to half the room at least, and then the answer on the right."""
        room = self.settings.max_tokens - len(self.start) - 1
        prompt = prompt[-max(room // 2, room - len(answer)) :]
        tokens = [*self.start, *prompt, *answer, end_token(self.loader.tokenizer)][: self.settings.max_tokens]
        return self.loader.examiner.on_the_end(tokens, len(self.start + prompt))
