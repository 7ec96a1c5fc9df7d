"""The types and defaults of every config key. It imports no torch, so errors come quickly."""

import random
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from safari_torch.data.table.options import TableOptions
from safari_torch.runtime.identity import identity


@dataclass
class NavigationConfig:
    name: str = "navigation"
    n_agents: int = 15
    horizon: int = 50
    collision_penalty: float = 0.0
    force_noise: float = 0.0


@dataclass
class EpidemicConfig:
    name: str = "epidemic"
    n_agents: int = 30
    horizon: int = 50


@dataclass
class LinearConfig:
    name: str = "linear"
    n_agents: int = 10
    horizon: int = 8
    traits: int = 0


@dataclass
class FleetConfig:
    name: str = "fleet"
    n_agents: int = 100
    horizon: int = 12
    layout: str = "line"
    zones: int | None = None
    move_cost: float = 0.05
    varying: bool = True
    barred: list[list[int]] = field(default_factory=list)


@dataclass
class RegulatorConfig:
    name: str = "regulator"
    n_agents: int = 30
    horizon: int = 10


@dataclass
class OutreachConfig:
    name: str = "outreach"
    n_agents: int = 200
    horizon: int = 20
    calls: float = 0.1


@dataclass
class PettingZooConfig:
    name: str = "pettingzoo"
    factory: str = MISSING
    kwargs: dict[str, Any] = field(default_factory=dict)
    horizon: int | None = None


@dataclass
class NoEnvConfig:
    name: str = "none"


@dataclass
class LoggedConfig:
    name: str = MISSING
    episodes: int = 500
    seed: int | None = None
    policy: str | None = None
    ongoing: bool = False
    digits: int | None = None


@dataclass
class ComaLogConfig(LoggedConfig):
    name: str = "coma"
    vote: bool = True
    rounds: int = 160
    trained_agents: int | None = None


@dataclass
class FileConfig(TableOptions):
    name: str = "file"
    path: str = MISSING
    episodes: int | None = None
    ongoing: bool | None = None


@dataclass
class KernelConfig:
    name: str = MISSING
    lengthscale: float | None = None
    _target_: str | None = None  # Its arguments are further keys, added with a plus sign.


@dataclass
class SafariConfig:
    name: str = "safari"
    beta: float | None = None
    ridge: float | None = None
    prior_weight: float | None = None
    discount: float | None = None
    horizon: int | None = None
    standardize: bool = True
    reward_range: list[float] | None = None
    mean_field: bool = True
    control_variate: bool = True
    effort: float = 1.0
    budget: Any = None
    prices: Any = None
    spend: float | None = None
    memory: bool = False


@dataclass
class PaperConfig:
    name: str = "paper"
    beta: float = 1.0
    ridge: float = 1.0
    horizon: int | None = None
    standardize: bool = True
    reward_range: list[float] | None = None
    schedule: str | None = None
    decay: float | None = None
    delta: float = 0.05
    own_reward: bool = False


@dataclass
class OnlineConfig:
    name: str = MISSING
    rounds: int = 160
    discount: float = 0.95
    exploration: float = 0.2
    anneal: float = 0.998
    policy_rate: float = 0.01
    critic_rate: float = 0.01
    entropy: float = 0.1
    trained_agents: int | None = None
    pretrained: bool = False


@dataclass
class CloningConfig:
    name: str = "bc"
    horizon: int | None = None
    effort: float = 1.0


@dataclass
class ConservativeConfig:
    name: str = "cql"
    team: bool = True
    alpha: float = 0.3
    discount: float = 0.9
    horizon: int | None = None
    effort: float = 1.0


@dataclass
class TD3BCConfig:
    name: str = "td3bc"
    alpha: float = 10.0
    discount: float = 0.9
    horizon: int | None = None
    effort: float = 1.0


@dataclass
class EvalConfig:
    episodes: int = 100
    curve: list[int] = field(default_factory=list)
    previews: int = 3
    picture: bool = True
    estimate: bool = True
    known_before: list[str] = field(default_factory=list)
    theory: bool = False
    vote: bool = False


@dataclass
class JobConfig:
    env: Any = MISSING
    data: Any = MISSING
    algo: Any = MISSING
    kernel: Any = MISSING
    eval: EvalConfig = field(default_factory=EvalConfig)
    seed: int = 0
    device: str = "auto"
    threads: int | None = None
    objective: str = "estimate"
    cache: str = "runs/cache"
    checkpoint_seconds: float = 30.0
    # For experiments: the small preset, a random search's trial, and how to draw the sweep.
    small: bool = False
    trial: int = 0
    label: str | None = None
    figure: Any = None


ENVS: dict[str, Any] = {
    "navigation": NavigationConfig,
    "epidemic": EpidemicConfig,
    "linear": LinearConfig,
    "fleet": FleetConfig,
    "regulator": RegulatorConfig,
    "outreach": OutreachConfig,
    "pettingzoo": PettingZooConfig,
    "none": NoEnvConfig,
}
SCHEMAS = {
    **ENVS,
    "logged": LoggedConfig,
    "coma_log": ComaLogConfig,
    "online": OnlineConfig,
    "file": FileConfig,
    "kernel": KernelConfig,
    "safari": SafariConfig,
    "paper": PaperConfig,
    "bc": CloningConfig,
    "cql": ConservativeConfig,
    "td3bc": TD3BCConfig,
}


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored config, with the keys that were added since it was written."""
    added: dict[str, Any] = {"eval": asdict(EvalConfig())}
    if stored.get("data", {}).get("name") == "file":
        added["data"] = asdict(TableOptions())
    if stored.get("algo", {}).get("name") == "safari":
        added["algo"] = asdict(SafariConfig())

    def merged(defaults: Any, given: Any) -> Any:
        if not (isinstance(defaults, dict) and isinstance(given, dict)):
            return given
        return defaults | {key: merged(defaults.get(key), value) for key, value in given.items()}

    return merged(added, stored)


@cache
def register() -> None:
    """Tell Hydra the schemas and the experiments' resolvers, once."""
    store = ConfigStore.instance()
    store.store("job_schema", JobConfig)
    for name, schema in SCHEMAS.items():
        # Under hydra/, so that --help does not offer them as choices.
        store.store(name, schema, group="hydra/schema")
    resolvers: dict[str, Any] = {
        "sized": lambda full, small, _root_: small if _root_.small else full,
        # The paper plays 100 agents with the policies that it trained on 15.
        "trained_with": lambda agents: 15 if agents > 30 else agents,
        "seed_unless": lambda shared: None if shared else 0,
        "log_uniform": _log_uniform,
        "identity": _identity,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_resolver(name, resolver, replace=True)


def _log_uniform(low: float, high: float, name: str, trial: int) -> float:
    return round(low * (high / low) ** random.Random(f"{name} {trial}").random(), 3)


def _identity(_root_: Any) -> str:
    job = OmegaConf.masked_copy(_root_, [key for key in _root_ if key != "hydra"])
    plain: Any = OmegaConf.to_container(job, resolve=True)
    return identity(plain)
