# Textual entailment (GLUE's RTE), worded as in the harness's `rte`. The file has sentence1, sentence2 and label.
task: rte_local
dataset_path: csv
dataset_kwargs:
  data_files:
    validation: ${GROUNDING_DATA}/text/rte/dev.tsv
  delimiter: "\t"
validation_split: validation
output_type: multiple_choice
doc_to_text: "{{sentence1}}\nQuestion: {{sentence2}} True or False?\nAnswer:"
doc_to_choice: ["True", "False"]
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
