# A few model-written questions, enough to compare two back ends of lm-eval. They measure nothing about a model.
task: crafts
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm_eval/crafts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
