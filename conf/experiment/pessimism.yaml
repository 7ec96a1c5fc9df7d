# @package _global_
# Pessimism against none, as coverage worsens.
defaults:
  - /hydra/shared/theory_task
  - _self_

data:
  episodes: ${sized:100,10}
figure:
  title: Sub-optimality, by log
  x: data.name
  order: [random, medium, expert]
  series: algo.beta
  y: [suboptimality]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      data: random,medium,expert
      algo.beta: ${sized:'0,0.1,0.25,1','0,1'}
      seed: ${sized:'1,2,3','1'}
