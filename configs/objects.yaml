# Look, then say, on real photos, sized for two cores. It needs GROUNDING_DATA (see docs/configs.md).
# The settings were chosen on coda+memory_colors:dev, and the test half was run once they were fixed.
seeds: [0, 1, 2, 3, 4]

arms:
  base:
  text:
  text-teacher: {images: none, says: true}
  shuffled: {says: true}
  distilled: {says: true, controls: [text, text-teacher, shuffled]}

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
  text: {name: distilbert/distilgpt2}
  vision: {name: facebook/dinov2-small, mode: frozen, image_size: 140}
  head: {layers: 1}

train:
  steps: 2  # These teachers read a frozen tower and pixels, and need no joint training.
  batch_size: 16
  threads: 1

say:
  lr: 1e-3
  properties:
    color:
      words: [black, blue, brown, gray|grey, green, orange, pink, purple, red, white, yellow]
      teachers: {pixels: 1, probe: 0.5, text: 0.2}
      frames:
        - The {noun} was colored
        - All {nouns} look
        - Every {noun} looks
        - Typical {nouns} were

eval:
  tasks: ["coda+memory_colors:test", "piqa:600", "prost:400", "wikitext2:3"]

verdict:
  subset: pictured
