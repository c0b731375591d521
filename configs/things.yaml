# Does joint training on photos of things teach an LM their physical properties? It needs GROUNDING_DATA (see
# docs/configs.md). The settings were chosen on the dev halves, and the test halves were run once they were fixed.
seeds: [0, 1, 2, 3, 4]

data:
  train:
    - ${GROUNDING_DATA}/photos/objects/labels.csv
    - ${GROUNDING_DATA}/photos/everyday/labels.csv
  holdout: 0.03
  text: ${GROUNDING_DATA}/text/wikitext2/wikitext2_train.txt  # It only tells which tokens are common.

model:
  text: {name: distilbert/distilgpt2}
  vision: {name: facebook/dinov2-small, image_size: 112, grid: 2, colors: true}
  head: {layers: 1}
  image_projection: {patches: true}
  word_projection: {direct: true}
  logit_scale: 8

# These captions are only names, so the LM's losses have little to teach. The limit on the change keeps the LM
# unharmed, and the anchor would double the cost.
losses: {contrastive: 1, caption: 0.01, blind: 0.01, anchor: 0}

train:
  steps: 100
  batch_size: 1024
  balanced: true
  read_every: 256
  tune: embeddings
  change_lr: 120
  max_change: 0.5
  warmup: 0.05
  precision: fp32
  threads: 1

eval:
  tasks:
    - things_size:test:tuned
    - things_size:test:probe
    - forbes:test:probe
    - newton:test:probe
    - coda+memory_colors:test:probe
    - things_size:test:1000
    - coda+memory_colors:test
    - piqa
    - wikitext2:3

verdict:
  primary: things_size:test:tuned
  subset: pictured
