# Word analogies (Mikolov et al. 2013). An item is right if the fourth word is the model's own continuation.
task: analogies
custom_dataset: !function readers.analogies
dataset_kwargs:
  file: ${GROUNDING_DATA}/text/google_analogy/questions-words.txt
test_split: test
output_type: loglikelihood
doc_to_text: "{{a}} is to {{b}} as {{c}} is to"
doc_to_target: " {{d}}"
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
