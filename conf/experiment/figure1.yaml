# @package _global_
# The paper's Figure 1: the online learners' training curves with 15 agents.
defaults:
  - override /algo: coma

env:
  n_agents: ${sized:15,3}
  horizon: ${sized:50,4}
algo:
  rounds: ${sized:160,2}
eval:
  episodes: ${sized:20,2}
  picture: false
  estimate: false
  previews: 16
figure:
  title: Navigation with 15 agents
  x: curve
  series: algo.name
  y: [score]
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: coma,coma_o,iac,vdn
      seed: ${sized:'1,2,3','1'}
