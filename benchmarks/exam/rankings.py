"""The rankings that a team under a budget would otherwise use.

The first two are told which column is the stage, and that the others never change.
"""

import itertools
import warnings
from functools import partial

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from safari_torch.envs.arms import Model

from exam import budgets, ours

MOST_ROWS = 40_000  # Of one stage and action


def estimated(sitting):
    """A function from people to their model, by regressions for each stage and action."""
    log, task = sitting.log, sitting.task
    before, after = log.observations[:, :-1].flatten(0, 2), log.observations[:, 1:].flatten(0, 2)
    actions, rewards, fits = log.actions.flatten(), log.rewards.flatten(), {}
    for stage, action in itertools.product(range(task.n_stages), range(task.n_actions)):
        rows = ((before[:, 0] == stage) & (actions == action)).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // MOST_ROWS]
        if len(rows):
            states, nexts = before[rows].double().numpy(), after[rows, 0].long().numpy()
            fits[stage, action] = _fit(states, nexts, rewards[rows].numpy(), task.n_stages)

    def model(people):
        states = task.observe(people).flatten(0, 1).double().numpy()
        shape = len(states), task.n_stages, task.n_actions, task.n_stages
        moves, paid = np.zeros(shape), np.zeros(shape)
        for stage, action in itertools.product(range(task.n_stages), range(task.n_actions)):
            states[:, 0] = stage
            fit = fits.get((stage, action), fits[stage, 0])
            moves[:, stage, action], paid[:, stage, action] = fit(states)
        return Model(*(torch.tensor(x).unflatten(0, people.stages.shape) for x in (moves, paid)))

    return model


def _fit(states, nexts, rewards, count):
    """Logistic regression on a polynomial or on clusters' distances, chosen by cross-validation."""
    seen, sizes = np.unique(nexts, return_counts=True)
    moves = None
    if len(seen) > 1 and sizes.min() >= 6 and states.shape[1] > 1:
        terms = [PolynomialFeatures(degree) for degree in (1, 2, 3)] + [KMeans(12, random_state=0)]
        steps = [("scale", StandardScaler()), ("terms", terms[0]), ("fit", LogisticRegression())]
        grid, folds = (
            {"terms": terms, "fit__C": [0.01, 0.1, 1]},
            KFold(3, shuffle=True, random_state=0),
        )
        with warnings.catch_warnings(action="ignore"):
            moves = GridSearchCV(Pipeline(steps), grid, scoring="neg_log_loss", cv=folds)
            moves.fit(states, nexts)
    paid = make_pipeline(PolynomialFeatures(2), RidgeCV([1e-3, 0.1, 10]))
    paid.fit(np.hstack([states, np.eye(count)[nexts]]), rewards)

    def predict(states):
        chances = np.zeros((len(states), count))
        chances[:, seen] = sizes / sizes.sum() if moves is None else moves.predict_proba(states)
        ends = (np.tile(end, (len(states), 1)) for end in np.eye(count))
        return chances, np.stack([paid.predict(np.hstack([states, end])) for end in ends], 1)

    return predict


def by_model(sitting):
    """The returns of Whittle's index, and of the uplift in the next reward or the one after."""
    task, model = sitting.task, estimated(sitting)

    def uplift(people, ahead):
        moves, rewards = model(people)
        paid = (moves * rewards).sum(-1)
        return (paid + ahead * (moves * paid[..., None, None, :, 0]).sum(-1))[None]

    uplifts = (task.by_table(lambda people, x=ahead: uplift(people, x)) for ahead in (0, 1))
    return {
        "Whittle": sitting.play(task.by_whittle(model)),
        "uplift": max(map(sitting.play, uplifts)),
    }


def result(sitting, column):
    if column == "top-k of Q":
        return sitting.kept(f"top-k {ours.name('default')}", lambda: {"return": top_k(sitting)})
    if column == "fixed order":
        return sitting.kept(column, lambda: {"return": best_order(sitting)})
    return {"return": sitting.kept("rankings", lambda: by_model(sitting))[column]}


def top_k(sitting, policy=None):
    """Our own Q, fitted without the budget. It serves those who gain, or fills it, if better."""
    task = sitting.task
    policy = policy or ours.policy(sitting, "default", **dict.fromkeys(budgets.settings(task)))

    def act(view, generator, fills):
        q = policy.q_values(view.observations, view.step, legal=view.legal)
        uses = task.budget.uses(q).sum(0)
        return task.serve(q + fills * (q[..., :1] - q).nan_to_num(0, 0, 0).max() * uses, generator)

    return max(sitting.play(partial(act, fills=fills)) for fills in (False, True))


def best_order(sitting):
    """The best return of any fixed order of the stages, from any of which on no one is served."""
    task, returns = sitting.task, []
    for count in range(1, task.n_stages + 1):
        for order in itertools.permutations(range(task.n_stages), count):
            scores = torch.tensor([[0.0, -1.0]]).repeat(task.n_stages, 1)
            scores[list(order), 1] = 1.0 + torch.arange(count)
            actor = task.by_table(
                lambda people, x=scores: x.expand(1, *people.stages.shape, -1, -1)
            )
            returns.append(sitting.play(actor))
    return max(returns)
