# Translation of image descriptions from English to German (Multi30k, test 2016).
task: multi30k_en_de
custom_dataset: !function readers.parallel_text
dataset_kwargs:
  source: ${GROUNDING_DATA}/text/multi30k/test_2016_flickr.en.gz
  target: ${GROUNDING_DATA}/text/multi30k/test_2016_flickr.de.gz
test_split: test
output_type: generate_until
doc_to_text: "Translate English to German: {{source}}\nGerman:"
doc_to_target: target
generation_kwargs: {until: ["\n"], do_sample: false, max_gen_toks: 64}
metric_list:
  - {metric: bleu, aggregation: bleu, higher_is_better: true}
