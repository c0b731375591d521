"""The last stage of every trained arm: instructions and their answers, with a loss on the answers alone."""

import torch

from grounding.config.schema import Config
from grounding.data.loader import Loader, share
from grounding.model.batch import Batch, Step
from grounding.model.targets import Example, target_count
from grounding.training.optimizer import adamw, text_rate
from grounding.training.stages.base import Run, Stage
from grounding_datasets.common.files import digest
from grounding_datasets.instructions import Instruction
from grounding_datasets.sampling import shuffled_range, stream_seed
from grounding_encoders.tokenization import added_start, encode_plain, end_token


def losses(config: Config) -> dict[str, float]:
    return config.instruct_weights(config.arm)


def build(run: Run, first_step: int, steps_done: int) -> Stage:
    """Nothing is decayed: that alone would wear away what the earlier stages left in the embeddings."""
    config = run.config
    assert config.instruct
    parameters = [parameter.requires_grad_() for parameter in run.text_parameters]
    optimizer = adamw([{"params": parameters, "peak_lr": config.instruct.lr or text_rate(config)}])
    load = InstructionLoader(run.loader, run.prepared.instructions, first_step).step
    return Stage(range(first_step, first_step + config.instruct.steps), load, losses(config), optimizer)


class InstructionLoader:
    """Each pass holds every pair once, in the next of the templates. The passages of plain text go on."""

    def __init__(self, loader: Loader, pairs: list[Instruction], first_step: int) -> None:
        assert loader.config.instruct
        self.loader, self.pairs, self.settings, self.first_step = loader, pairs, loader.config.instruct, first_step
        self.tokenizer = loader.collator.tokenizer
        self.start = added_start(self.tokenizer)

    def step(self, number: int) -> Step:
        loader, config, size = self.loader, self.loader.config, self.settings.batch_size
        examples = self._examples(number - self.first_step)
        # The same passages and dropout in an arm that had no say stage.
        number += config.train.steps + (config.say.steps if config.say else 0) - self.first_step
        passages = loader.passages(number)
        inputs = [example.inputs for example in examples + passages]
        step = Step(pairs=size, tokens=target_count(examples + passages), digest=digest(inputs))
        for microbatch, count in loader.local_microbatches():
            text = loader.collator.batch(examples[share(size, microbatch, count)], target_count(examples))
            batch = Batch(text, torch.empty(0), None)
            step.microbatches.append(loader.completed(batch, number, passages, microbatch, count))
        return step

    def _examples(self, number: int) -> list[Example]:
        pairs, size, templates = self.pairs, self.settings.batch_size, self.settings.templates
        seed = stream_seed(self.loader.config.seed, "instructions")
        prompts, answers = [], []
        for position, pair in enumerate(shuffled_range(number * size, (number + 1) * size, len(pairs), seed)):
            instruction, answer = pairs[pair]
            template = templates[(pair + (number * size + position) // len(pairs)) % len(templates)]
            prompt = template.replace("{instruction}", instruction)
            prompts.append(prompt.rstrip(" "))
            answers.append(answer if prompt.endswith("\n") else f" {answer}")
        return list(map(self._example, *(encode_plain(self.tokenizer, texts) for texts in (prompts, answers))))

    def _example(self, prompt: list[int], answer: list[int]) -> Example:
        """A long prompt is cut on the left, to half the room at least, and then the answer on the right."""
        room = self.settings.max_tokens - len(self.start) - 1
        prompt = prompt[-max(room // 2, room - len(answer)) :]
        tokens = [*self.start, *prompt, *answer, end_token(self.tokenizer)][: self.settings.max_tokens]
        return self.loader.targets.on_the_end(tokens, len(self.start + prompt))
