"""A Hydra sweeper that plans on plain data, where the basic one composes every point twice."""

from typing import Any

from hydra.plugins.sweeper import Sweeper as HydraSweeper


class Sweeper(HydraSweeper):
    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.session = task_function

    def sweep(self, arguments: list[str]) -> Any:
        """Returns the plan of the whole grid, so that all of it is checked before any of it starts."""
        return self.session.plan()
