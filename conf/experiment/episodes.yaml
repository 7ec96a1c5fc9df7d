# @package _global_
# Corollary 1's rate, with the theorem's β for a finite spectrum.
defaults:
  - /hydra/shared/theory_task
  - _self_

algo:
  schedule: finite
  beta: 5e-5
eval:
  theory: true
figure:
  title: Sub-optimality and its bound
  x: data.episodes
  y: [suboptimality, bound]
  log: true
  also: [chosen.beta, theory.sandwich, theory.coverage, theory.effective_dimension]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data.episodes: ${sized:'30,100,300,1000,2000','10,20'}
      seed: ${sized:'1,2,3','1'}
