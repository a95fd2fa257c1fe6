# The same script, with its ranks started by `accelerate launch`.
defaults: [hf_trainer, _self_]
script: null
command: >-
  accelerate launch --num_processes ${run:world_size} --main_process_port ${run:master_port} hf_trainer/train.py
