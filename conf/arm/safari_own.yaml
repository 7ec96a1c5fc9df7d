# @package _global_
# A bar of Figure 2: the default learner on COMA-O's log.
defaults:
  - override /algo: safari
  - override /data: coma

label: "own actions: default learner"
data:
  vote: false
  rounds: ${sized:160,2}
  episodes: ${sized:500,10}
  trained_agents: ${trained_with:${env.n_agents}}
algo:
  effort: ${sized:1,0.01}
