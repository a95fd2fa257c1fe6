# A Hugging Face Trainer script. Any field of TrainingArguments can be a param.
script: hf_trainer/train.py
params:
  output_dir: ${run:checkpoint_dir}
  max_steps: 100
  learning_rate: 3.0e-3
  per_device_train_batch_size: 16
  logging_steps: 10
  save_steps: 50
  save_total_limit: 2
  enable_jit_checkpoint: true  # save at the stop signal; transformers 4 has no such field
  report_to: none
  disable_tqdm: true

checkpoints: {dir: output, layout: hf}
resume_args: [--resume_from_checkpoint, "${run:resume_from}"]

metrics:
  epoch: "'epoch': '?([^'}]+)"
  loss: "'loss': '?([^',]+)"
metrics_from: [output/all_results.json]
objective: {metric: eval_loss, mode: min}
