# @package _global_
# A bar of Figure 2.
defaults:
  - override /algo: iac

label: "own actions: IAC"
algo:
  pretrained: true
  rounds: ${sized:160,2}
  trained_agents: ${trained_with:${env.n_agents}}
