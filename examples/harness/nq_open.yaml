# Open questions (Natural Questions). An answer is right if it equals any of those in the item's list.
task: nq_open_local
dataset_path: json
dataset_kwargs:
  data_files:
    validation: ${GROUNDING_DATA}/text/nq_open/NQ-open.dev.jsonl
validation_split: validation
output_type: generate_until
doc_to_text: "Q: {{question}}?\nA:"
doc_to_target: answer
generation_kwargs: {until: ["\n", ".", ","], do_sample: false, max_gen_toks: 16}
filter_list:
  - name: stripped
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true, ignore_punctuation: true}
