# @package _global_
# No curse of many agents.
defaults:
  - /hydra/shared/theory_task
  - _self_

data:
  episodes: ${sized:1000,10}
eval:
  episodes: ${sized:20,2}
figure:
  title: Sub-optimality and its bound, by agents
  x: env.n_agents
  series: algo.own_reward
  y: [suboptimality, bound]
  log: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.n_agents: ${sized:'10,30,100,300,1000','3,6'}
      algo.own_reward: true,false
      seed: ${sized:'1,2,3','1'}
