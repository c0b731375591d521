# The objects study with another tower and a second property, as a short trial: one seed, and nothing tuned for it.
extends: objects
seeds: [0]

arms:
  text-teacher: {images: none, says: true}
  shuffled: {says: true}
  distilled: {says: true, controls: [text-teacher, shuffled]}

model:
  text: {name: HuggingFaceTB/SmolLM2-135M}

train:
  steps: 1
  batch_size: 4

say:
  properties:
    material:
      words: [brick, cloth|fabric, concrete, glass, leather, metal|steel, paper, plastic, rubber, stone|rock, wood|wooden]
      frames:
        - The {noun} was built out of
        - All {nouns} consist of

eval:
  tasks: ["coda+memory_colors:dev", vicomte_material]
