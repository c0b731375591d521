# The objects study with another tower and a second property, as a short trial: one seed, and nothing tuned for it.
seeds: [0]

arms:
  text-teacher: {images: none, says: true}
  shuffled: {says: true}
  distilled: {says: true, controls: [text-teacher, shuffled]}

data:
  train:
    - path: ${GROUNDING_DATA}/photos/flickr8k/Flickr8k.token.txt
      only: ${GROUNDING_DATA}/photos/flickr8k/Flickr_8k.trainImages.txt
    - path: ${GROUNDING_DATA}/photos/coco/captions.json
    - path: ${GROUNDING_DATA}/photos/objects/labels.csv
  text:
    path: ${GROUNDING_DATA}/text/wikitext2/wikitext2_train.txt
    passages: 1
  max_caption_tokens: 20

model:
  text: {name: HuggingFaceTB/SmolLM2-135M}
  vision: {name: facebook/dinov2-small, mode: frozen, image_size: 140}
  head: {layers: 1}

train:
  steps: 1  # These teachers read a frozen tower and pixels, and need no joint training.
  batch_size: 4
  threads: 1

say:
  properties:
    color:
      words: [black, blue, brown, gray|grey, green, orange, pink, purple, red, white, yellow]
      teachers: {pixels: 1, probe: 0.5, text: 0.2}
      frames:
        - The {noun} was colored
        - All {nouns} look
        - Every {noun} looks
        - Typical {nouns} were
    material:
      words: [brick, cloth|fabric, concrete, glass, leather, metal|steel, paper, plastic, rubber, stone|rock, wood|wooden]
      frames:
        - The {noun} was built out of
        - All {nouns} consist of

eval:
  tasks: ["coda+memory_colors:dev", vicomte_material]

verdict:
  subset: pictured
