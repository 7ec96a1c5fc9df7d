"""The tutorial's made-up fleet. `python -m safari_torch.example` writes its two tables."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa

from safari_torch.cli import words
from safari_torch.data.table.writing import write_table
from safari_torch.runtime.errors import require

SERVICE_COST = 400.0


class Vans:
    """Each week a van is driven or serviced. Running costs rise with the distance since service."""

    def __init__(self, vans: int = 120, seed: int = 0) -> None:
        self.random, self.date = np.random.default_rng(seed), date(2023, 1, 2)
        self.in_city, self.km = np.arange(vans) % 2 == 0, np.zeros(vans)
        for _ in range(52):
            self.week(self.habit())

    def today(self) -> pa.Table:
        """Each van's state before this week's decision."""
        return pa.table(
            {
                "week": [self.date] * len(self.km),
                "van": [f"V{number:03}" for number in range(len(self.km))],
                "route": np.where(self.in_city, "city", "motorway"),
                "km_since_service": self.km.round(),
            }
        )

    def habit(self) -> np.ndarray:
        """What the depot does now: it services late, and now and then early."""
        chance = 0.02 + 0.2 / (1 + np.exp((26_000 - self.km) / 3000))
        return np.where(self.random.random(len(chance)) < chance, "service", "drive")

    def week(self, decisions: np.ndarray) -> np.ndarray:
        """Carry out the decisions, and return each van's cost."""
        serviced, luck = decisions == "service", self.random.uniform(0.5, 1.5, (2, len(self.km)))
        running = self.km * np.where(self.in_city, 0.008, 0.005) + 20 * luck[0]
        self.km = np.where(serviced, 0, self.km + np.where(self.in_city, 600, 1200) * luck[1])
        self.date += timedelta(weeks=1)
        return np.where(serviced, SERVICE_COST, running).round(2)

    def record(self, decisions: np.ndarray) -> pa.Table:
        """Carry out the decisions, and return the week's rows for the log."""
        rows = self.today().append_column("decision", pa.array(decisions))
        return rows.append_column("cost", pa.array(self.week(decisions)))

    def history(self, weeks: int = 80) -> pa.Table:
        """The log of so many weeks of the depot's habit."""
        return pa.concat_tables(self.record(self.habit()) for _ in range(weeks))


@words.command
def main() -> None:
    log, today, vans = Path("vans.csv"), Path("today.csv"), Vans()
    for file in (log, today):
        require(not file.exists(), f"{file} exists; move it, or work in another folder")
    write_table(vans.history(), log)
    write_table(vans.today(), today)
    print(f"wrote {log} and {today}")


if __name__ == "__main__":
    main()
