"""The exam: pairs of a task and a log, on which every change to the learner is judged."""
