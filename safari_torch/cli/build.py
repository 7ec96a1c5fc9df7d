"""From config groups to simulators, logs and learners."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gpytorch.kernels import Kernel
from hydra.utils import instantiate
from torch import Tensor

from safari_torch.baselines.cloning import Cloning
from safari_torch.baselines.conservative import ConservativeQ
from safari_torch.baselines.online.learners import METHODS, Online
from safari_torch.baselines.td3bc import TD3BC
from safari_torch.cli.cache import trained
from safari_torch.cli.words import TABLE_KEYS, read_pairs
from safari_torch.data.labels import Labels
from safari_torch.data.load import load_trajectories
from safari_torch.data.trajectories import Trajectories
from safari_torch.envs import Epidemic, Fleet, Linear, Navigation, Outreach, Regulator, Simulator
from safari_torch.envs.actors import Actor, View, follow
from safari_torch.learners.paper import PaperSafari
from safari_torch.learners.safari.learner import Safari
from safari_torch.policies.loading import load_policy
from safari_torch.reporting.board import Progress
from safari_torch.reporting.keys import flatten
from safari_torch.runtime.errors import SettingError, import_named, require
from safari_torch.runtime.seeding import derive_seed

Config = dict[str, Any]
AnyLearner = Safari | PaperSafari | Cloning | ConservativeQ | TD3BC | Online

TASKS: dict[str, Any] = {
    "navigation": Navigation,
    "epidemic": Epidemic,
    "linear": Linear,
    "fleet": Fleet,
    "regulator": Regulator,
    "outreach": Outreach,
}
KERNEL_LEARNERS: dict[str, Any] = {"safari": Safari, "paper": PaperSafari}
BASELINES: dict[str, Any] = {"bc": Cloning, "cql": ConservativeQ, "td3bc": TD3BC}


def build_simulator(env: Config, device: torch.device) -> Simulator | None:
    if env["name"] == "none":
        return None
    if env["name"] != "pettingzoo":
        return _choose("env", env, TASKS)(**_settings(env), device=device)
    from safari_torch.envs.from_pettingzoo import PettingZoo  # Only now is PettingZoo loaded.

    factory = import_named("env.factory", env["factory"])
    try:
        made = factory(**env["kwargs"])
    except TypeError as error:
        raise SettingError(f"env.factory does not take {env['kwargs']}: {error}") from error
    return made if isinstance(made, Simulator) else PettingZoo(made, env["horizon"])


def resized(env: Config, agents: int | None, device: torch.device) -> Simulator | None:
    """The task with another number of agents, if one is given."""
    require(agents is None or "n_agents" in env, f"env={env['name']} has no n_agents to change")
    return build_simulator(env if agents is None else env | {"n_agents": agents}, device)


def build_log(config: Config, simulator: Simulator | None) -> Trajectories:
    data, episodes = config["data"], config["data"]["episodes"]
    if data["name"] == "file":
        options = {key: data[key] for key in TABLE_KEYS}
        log = load_trajectories(data["path"], ongoing=data["ongoing"], **options)
        require(
            episodes is None or 1 <= episodes <= len(log),
            f"data.episodes must be from 1 to the log's {len(log)}, not {episodes}",
        )
        return log if episodes is None else log[:episodes]
    if simulator is None:
        raise SettingError(f"data={data['name']} needs a simulator; env=none takes data=file")
    policy = data["name"] if data["policy"] is None else _logging_policy(data["policy"])
    seed = config["seed"] if data["seed"] is None else data["seed"]
    if policy == "coma":
        learner = Online("coma" if data["vote"] else "coma_o", data["rounds"], seed=seed)
        task = resized(
            config["env"], data["trained_agents"], getattr(simulator, "device", torch.device("cpu"))
        )
        assert task is not None
        policy = learner.explorer(trained(learner, task, config, Progress(), reuse=True))
    log = simulator.collect(policy, episodes, derive_seed(seed, "log"))
    log.ongoing = data["ongoing"]
    return (
        log
        if data["digits"] is None
        else log.but(observations=_cut(log.observations, data["digits"]))
    )


def _cut(values: Tensor, digits: int) -> Tensor:
    """Truncated to so many significant figures."""
    require(digits >= 1, f"data.digits must be at least 1, not {digits}")
    unit = 10 ** (values.double().abs().clamp_min(1e-30).log10().floor() + 1 - digits)
    return ((values / unit).trunc() * unit).to(values.dtype)


def check_fits(what: str, n_features: int, labels: Labels, simulator: Simulator) -> None:
    wanted = Labels.numbered(0, simulator.n_actions, simulator.bounds).choices
    require(
        (n_features, labels.choices) == (simulator.n_features, wanted),
        f"the {what} has {n_features} features and {labels.choices}, but the task has "
        f"{simulator.n_features} and {wanted}; without a simulator, use env=none",
    )


def matched(log: Trajectories, simulator: Simulator) -> Trajectories:
    """The log with the simulator's actions, as it may never show some of them."""
    labels, wanted = log.labels, simulator.action_labels
    indices = Labels.numbered(0, simulator.n_actions).actions
    # Bare arrays hold indices, and a table the task's own numbers if it can.
    names = wanted if labels.options and set(labels.actions) <= set(wanted) else indices
    are_labels = not log.has_amounts and simulator.space is None
    if are_labels and labels.actions != wanted and set(labels.actions) <= set(names):
        labels, places = replace(labels, actions=wanted), [*map(names.index, labels.actions)]
        if len(places) == len(wanted):
            log = log.but(labels=labels)
        else:
            require(bool(log.legal.all()), f"legal must cover the task's {len(wanted)} actions")
            log = log.widened(labels, places)
    check_fits("log", log.n_features, log.labels, simulator)
    return log


def build_learner(config: Config, device: torch.device) -> AnyLearner:
    algo, kernel = config["algo"], config["kernel"]
    if algo["name"] in METHODS:
        own = {
            k: v for k, v in _settings(algo).items() if k not in ("trained_agents", "pretrained")
        }
        return Online(algo["name"], **own, seed=config["seed"])
    settings = {**_settings(algo), "seed": config["seed"], "device": device}
    for key in ("budget", "prices"):
        if isinstance(given := settings.get(key), str):
            settings[key] = read_pairs(f"algo.{key}", given)
    if algo["name"] in KERNEL_LEARNERS:
        settings.update(kernel=_kernel(kernel), lengthscale=kernel["lengthscale"])
    return _choose("algo", algo, KERNEL_LEARNERS | BASELINES)(**settings)


def _kernel(kernel: Config) -> str | Kernel:
    if kernel["_target_"] is None:
        return kernel["name"]
    arguments = {key: value for key, value in _settings(kernel).items() if key != "lengthscale"}
    # The user typed these classes' names. Hydra also checks the name where each is defined.
    named = [name for key, name in flatten(arguments).items() if key.endswith("_target_")]
    classes = [import_named("kernel._target_", name) for name in named]
    named += [f"{found.__module__}.{found.__qualname__}" for found in classes]
    made = instantiate(arguments, _convert_="all", _execution_whitelist_=named)
    require(isinstance(made, Kernel), f"kernel._target_ gave {made!r}, not a GPyTorch kernel")
    return made


def _logging_policy(name: str) -> Actor:
    """A saved policy, or an importable one: an object like ours, or `f(observations, step)`."""
    if Path(name).exists():
        return follow(load_policy(name))
    found = import_named("data.policy", name)
    if hasattr(found, "probabilities") or hasattr(found, "act"):
        return follow(found() if isinstance(found, type) else found)
    require(callable(found), f"data.policy={name} is neither a policy nor a function")

    def act(view: View, generator: torch.Generator) -> Tensor:
        actions = torch.as_tensor(found(view.observations, view.step), device=view.present.device)
        if view.space is not None:
            require(
                actions.shape == view.legal.shape,
                f"data.policy gave actions of shape {list(actions.shape)}, "
                f"not [episodes, agents, amounts] = {list(view.legal.shape)}",
            )
            return view.space.fitted(actions.to(view.space.low))
        require(
            actions.shape == view.present.shape,
            f"data.policy gave actions of shape {list(actions.shape)}, "
            f"not [episodes, agents] = {list(view.present.shape)}",
        )
        inside = (actions >= 0) & (actions < view.legal.shape[-1])
        require(bool(inside[view.present].all()), "data.policy gave an action that is out of range")
        return actions.long()

    return act


def _settings(group: Config) -> Config:
    return {key: value for key, value in group.items() if key != "name"}


def _choose(key: str, group: Config, choices: dict[str, Any]) -> Any:
    require(group["name"] in choices, f"{key} must be one of {', '.join(choices)}")
    return choices[group["name"]]
