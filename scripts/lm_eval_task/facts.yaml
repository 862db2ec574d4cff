# A small multiple-choice task for comparing lm-eval's back ends. Run it from the repository's root.
task: facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: scripts/lm_eval_task/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
