# @package _global_
# A bar of Figure 2: Algorithm 1 on COMA-O's log.
defaults:
  - override /algo: paper
  - override /data: coma

label: "own actions: Algorithm 1"
data:
  vote: false
  rounds: ${sized:160,2}
  episodes: ${sized:500,10}
  trained_agents: ${trained_with:${env.n_agents}}
  digits: 3
algo:
  beta: ${log_uniform:0.1,1.0,beta,${trial}}
  ridge: ${log_uniform:0.1,0.99,ridge,${trial}}
