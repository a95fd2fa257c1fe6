# TRL's own command, on the model and data set that trl_sft/prepare.py makes.
command: trl sft
params:
  model_name_or_path: trl_sft/tiny/model
  dataset_name: trl_sft/tiny/data
  output_dir: ${run:checkpoint_dir}
  max_steps: 100
  learning_rate: 3.0e-3
  logging_steps: 10
  save_steps: 50
  save_total_limit: 2
  bf16: false  # TRL's default needs a GPU
  report_to: none
  disable_tqdm: true

checkpoints: {dir: output, layout: hf}
resume_args: [--resume_from_checkpoint, "${run:resume_from}"]

metrics:
  epoch: "'epoch': '?([^'}]+)"
  loss: "'loss': '?([^',]+)"
objective: {metric: loss, mode: min}
