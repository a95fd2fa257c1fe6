# A Lightning program that is itself a Hydra app. Params are merged over its own config.
script: lightning_app/train.py
script_config: lightning_app/conf/config.yaml
pass_params: hydra
args: ["hydra.run.dir=${run:dir}"]
params:
  ckpt_path: ${run:resume_from}
  trainer: {max_steps: 200}

checkpoints: {dir: checkpoints, layout: lightning}

metrics_from: [csv/version_*/metrics.csv]
objective: {metric: val_loss, mode: min}
