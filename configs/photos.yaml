# A start for your own photos, captions and questions, small enough for a laptop's first hour.
# Change the paths, then see what it will cost with `grounding run THIS_FILE --plan`.
seeds: [0, 1, 2]

data:
  train:
    path: captions.csv  # or .xlsx, with a column of file names and one of captions
    images: photos
  # With a column called split, add `split: train` above, and these lines. The report then checks that images are used.
  # test: {path: captions.csv, images: photos, split: test}

model:
  text: {name: distilbert/distilgpt2}
  vision: {name: facebook/dinov2-small, image_size: 112}

train:
  steps: 30  # Enough to see a report. A real study needs hundreds at least, and thousands of photos.
  batch_size: 16

eval:
  tasks: [questions.csv]  # the columns context, choices and label; `grounding tasks` lists the built-in ones
