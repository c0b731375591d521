"""Your own objective, your own training loop, and a comparison, on the planted world: `python own_objective.py OUT`."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import grounding


class PredictColor(grounding.Objective):
    """Predicts an image's mean color from each of its caption's states."""

    needs = "images"

    def __init__(self, setup):
        super().__init__(setup)
        self.linear = torch.nn.Linear(setup.model.text_width, 3)

    def losses(self, model, batch, outputs):
        colors = batch.images.float().mean((1, 2)) / 255  # These are pixels, as the world's vision tower is trained.
        guesses = self.linear(batch.text.predictors(outputs.text_states))
        errors = guesses - colors.index_select(0, batch.image_index.images)
        return {"color": errors.square().sum() / batch.text.step_targets}


def train_further(run, steps):
    """Goes on with CLIP's loss and the LM's own, in a plain torch loop."""
    model = grounding.load(run)
    module = model.module.train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3)
    pairs = grounding.dataset("world", transform=model.preprocess)
    for _, samples in zip(range(steps), DataLoader(pairs, 32, shuffle=True, collate_fn=list), strict=False):
        pixels = torch.stack([image for image, _ in samples]).to(model.device)
        text = model.tokenize([captions[0] for _, captions in samples])
        states = module.encode_text(text)
        logits = module.image_features(module.encode_image(pixels)) @ module.text_features(text, states).T
        contrastive = torch.nn.functional.cross_entropy(module.logit_scale * logits, torch.eye(len(logits)).to(logits))
        (contrastive + module.token_loss(text, text.predictors(states))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return module.text, model.tokenizer


def main(out, steps=200):
    settings = {"seeds": [0, 1], "arms": ["text", "grounded"], "train.steps": steps, "eval.tasks": ["world_color"]}
    report = grounding.run_study(out=out / "study", overrides=settings | {"losses": {f"{__file__}:PredictColor": 1}})
    print(report["answer"])

    # These compare two fixed models. A claim about the method needs a folder for each of several seeds.
    run = out / "study/runs/grounded/0"
    grounding.evaluate(train_further(run, steps=0), "world_color", out=out / "before")
    grounding.evaluate(train_further(run, steps=50), "world_color", out=out / "after")
    (contrast,) = (
        row for row in grounding.compare(out / "after", out / "before")["contrasts"] if row["subset"] == "all"
    )
    print("After 50 more steps: {delta:+.3f} [{low:+.3f}, {high:+.3f}], {verdict}".format(**contrast))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
