# @package _global_
# What the theory's experiments share: Algorithm 1 with nothing rescaled, on a task that meets its assumptions.
defaults:
  - override /env: linear
  - override /algo: paper
  - override /kernel: linear
  - override /data: random

algo:
  beta: 0.25
  own_reward: true
  standardize: false
  reward_range: [0, 1]
kernel:
  lengthscale: 1.0
data:
  episodes: ${sized:300,10}
eval:
  episodes: ${sized:50,2}
  picture: false
  estimate: false
