"""Runs in d3rlpy's own environment, and answers `peer.py` over its standard streams."""

import os
import pickle
import sys
from types import SimpleNamespace

import numpy as np


class Server:
    def start(self, episodes, n_actions, seed, settings, has_amounts):
        import d3rlpy
        import torch
        from d3rlpy.preprocessing import (
            MinMaxActionScaler,
            StandardObservationScaler,
            StandardRewardScaler,
        )

        states, taken, rewards = (np.concatenate([e[at] for e in episodes]) for at in range(3))
        settings = {"batch_size": 256, **settings}
        # A column that hardly varies would otherwise be blown up.
        spreads = np.maximum(states.std(0), 0.05 * np.ptp(states, axis=0))
        centres, algo, self.unit = states.mean(0), settings.pop("algo"), float(rewards.std())
        if algo == "FQE":
            centres[-1], spreads[-1] = 0, 1
        settings["observation_scaler"] = StandardObservationScaler(centres, spreads)
        if algo != "BC":
            # A shift would pay agents for staying, where some of them end.
            centre = 0.0 if any(e[3] for e in episodes) else float(rewards.mean())
            settings["reward_scaler"] = StandardRewardScaler(centre, self.unit)
        if has_amounts:
            low, high = np.nanmin(taken, 0), np.nanmax(taken, 0)
            settings["action_scaler"] = MinMaxActionScaler(low, high)
            settings |= {"actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3, "tau": 0.02}
            if algo == "CQL":  # Its weight stays as given.
                settings |= {"alpha_learning_rate": 0.0, "n_action_samples": 3}
        else:
            settings.setdefault("learning_rate", 5e-4)
            settings |= {} if algo == "BC" else {"target_update_interval": 50} | settings

        def as_stored(actions):
            return actions.astype(np.float32) if has_amounts else actions[:, None].clip(0)

        d3rlpy.seed(seed)
        torch.set_flush_denormal(True)  # As ours does
        self.dataset = d3rlpy.dataset.ReplayBuffer(
            d3rlpy.dataset.InfiniteBuffer(),
            episodes=[
                d3rlpy.dataset.Episode(seen, as_stored(actions), paid[:, None], ended)
                for seen, actions, paid, ended in episodes
            ],
            action_space=d3rlpy.ActionSpace["CONTINUOUS" if has_amounts else "DISCRETE"],
            action_size=n_actions,
        )
        if algo == "FQE":
            reader = SimpleNamespace(predict_best_action=lambda seen: seen[:, -1].round().long())
            config = d3rlpy.ope.FQEConfig(**settings)
            self.learner = d3rlpy.ope.DiscreteFQE(SimpleNamespace(impl=reader), config, "cpu:0")
        else:
            config = getattr(d3rlpy.algos, f"{'' if has_amounts else 'Discrete'}{algo}Config")(
                **settings
            )
            self.learner = config.create("cpu:0")
        self.learner.build_with_dataset(self.dataset)

    def train(self, updates):
        for _ in range(updates):
            self.learner.update(self.dataset.sample_transition_batch(self.learner.batch_size))

    def values(self, states, n_actions):
        import torch

        scaler, forwarder = self.learner.observation_scaler, self.learner.impl._q_func_forwarder
        with torch.no_grad():  # `predict_value` would take a pass for each action.
            blocks = torch.from_numpy(states).split(10_000)
            found = [forwarder.compute_expected_q(scaler.transform(block)) for block in blocks]
        return self.unit * torch.cat(found).view(-1, n_actions).numpy()

    def predict(self, states):
        return self.learner.predict(states)


if __name__ == "__main__":
    # d3rlpy prints its own notes, which must not mix with the answers.
    answers, server = os.fdopen(os.dup(1), "wb"), Server()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    while sys.stdin.buffer.peek(1):
        name, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(server, name)(*arguments), answers)
        answers.flush()
