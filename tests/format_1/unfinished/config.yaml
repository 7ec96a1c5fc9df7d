env:
  name: linear
  n_agents: 10
  horizon: 8
  traits: 0
data:
  name: medium
  episodes: 30
  seed: null
  policy: null
  ongoing: false
  digits: null
algo:
  name: safari
  beta: null
  ridge: null
  prior_weight: null
  discount: null
  horizon: null
  standardize: true
  reward_range: null
  mean_field: true
  control_variate: true
  effort: 0.01
kernel:
  name: deep
  lengthscale: null
  _target_: null
eval:
  episodes: 100
  curve: []
  previews: 3
  picture: false
  estimate: false
  theory: false
  vote: false
seed: 0
device: auto
threads: null
objective: estimate
cache: runs/cache
checkpoint_seconds: 0.0
small: false
trial: 0
label: null
figure: null
