# A poor logging policy with some skill.
defaults:
  - /hydra/schema/logged@_here_
  - _self_

name: medium
