# @package _global_
# How the sub-optimality grows with the horizon, with the theorem's β.
defaults:
  - /hydra/shared/theory_task
  - _self_

algo:
  schedule: finite
  beta: 5e-5
figure:
  title: Sub-optimality and its bound, by horizon
  x: env.horizon
  y: [suboptimality, bound]
  log: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.horizon: ${sized:'2,4,8,16,32','2,3'}
      seed: ${sized:'1,2,3','1'}
