# Does the gain survive instruction tuning? Every arm ends on instructions about the nouns that the captions describe.
extends: world
seeds: [0, 1, 2]

instruct:
  data: world
  templates: ["{instruction} now", "please {instruction} for me", "task {instruction} answer"]
  steps: 150
  batch_size: 64
