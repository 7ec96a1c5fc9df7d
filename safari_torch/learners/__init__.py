"""The learners, and what they share: the pessimistic head, the backward loop and the policy."""
