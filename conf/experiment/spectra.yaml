# @package _global_
# The rate for each kind of spectrum, on continuous states.
defaults:
  - /hydra/shared/theory_task
  - _self_

env:
  traits: 2
eval:
  theory: true
figure:
  title: Sub-optimality and its bound, by kernel
  x: data.episodes
  series: kernel.name
  y: [suboptimality, bound]
  log: true
  also: [theory.sandwich, theory.effective_dimension]
  spectra: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      kernel: linear,rbf,laplace,ntk
      data.episodes: ${sized:'30,100,300,1000','10'}
      seed: ${sized:'1,2,3','1'}
