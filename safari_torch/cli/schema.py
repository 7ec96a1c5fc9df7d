"""The types and defaults of every config key. It imports no torch, so errors come quickly."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, OmegaConf

from safari_torch.data.table.options import TableOptions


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


@dataclass
class PaperConfig:
    name: str = "paper"
    beta: float = 1.0
    ridge: float = 1.0
    horizon: int | None = None
    standardize: bool = True
    reward_range: list[float] | None = None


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
class EvalConfig:
    episodes: int = 100
    curve: list[int] = field(default_factory=list)
    previews: int = 3
    picture: bool = True
    estimate: bool = True


@dataclass
class JobConfig:
    env: Any = MISSING
    data: Any = MISSING
    algo: Any = MISSING
    kernel: Any = MISSING
    eval: EvalConfig = field(default_factory=EvalConfig)
    seed: int = 0
    device: str = "auto"


ENVS: dict[str, Any] = {
    "navigation": NavigationConfig,
    "epidemic": EpidemicConfig,
    "linear": LinearConfig,
    "fleet": FleetConfig,
    "pettingzoo": PettingZooConfig,
    "none": NoEnvConfig,
}
SCHEMAS = {
    **ENVS,
    "logged": LoggedConfig,
    "file": FileConfig,
    "kernel": KernelConfig,
    "safari": SafariConfig,
    "paper": PaperConfig,
    "bc": CloningConfig,
    "cql": ConservativeConfig,
}


def register() -> None:
    """Tell Hydra the schemas, and the defaults that follow from another group's choice."""
    store = ConfigStore.instance()
    store.store("job_schema", JobConfig)
    for name, schema in SCHEMAS.items():
        # Under hydra/, so that --help does not offer them as choices.
        store.store(name, schema, group="hydra/schema")
    logs = {"pettingzoo": "random", "none": "file"}
    OmegaConf.register_new_resolver(
        "default_data", lambda env: logs.get(env, "medium"), replace=True
    )
    OmegaConf.register_new_resolver(
        "default_kernel", lambda algo: "rbf" if algo == "paper" else "deep", replace=True
    )
