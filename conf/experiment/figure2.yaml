# @package _global_
# The paper's Figure 2: offline learning from COMA's episodes, under the vote and without it.
env:
  horizon: ${sized:50,4}
eval:
  episodes: ${sized:20,2}
  picture: false
  estimate: false
  previews: 0
figure:
  title: Navigation, after training
  x: env.n_agents
  series: label
  y: [score]
  bars: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      env.n_agents: ${sized:'15,30,100','3'}
      arm: coma,coma_o,iac,paper_vote,paper_own,safari_own
      trial: ${sized:'0,1,2','0,1'}
      seed: ${sized:'1,2,3','1'}
