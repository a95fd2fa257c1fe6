"""Look at each machine that runs would execute on once, for the planner and the checks alike."""

from dataclasses import dataclass, field
from typing import Any

from launcher.base.problems import Problem, Refused
from launcher.executors import registry
from launcher.hardware.facts import Machine
from launcher.host.inspect import inspect
from launcher.runs.spec import Tunnel
from launcher.transport.calls import call


@dataclass
class Machines:
    # By tunnel, executor and question.
    seen: dict[tuple[Tunnel | None, str, str], Machine] = field(default_factory=dict)
    last: Machine | None = None
    last_executor: str = registry.DEFAULT

    @property
    def only(self) -> Machine | None:
        return self.last if len(self.seen) == 1 else None

    def look(self, cluster: dict[str, Any] | None = None) -> Machine:
        """Describe a cluster section's machine. With no section, that of the last one, or else this machine."""
        if cluster is None:
            return self.last or inspect(registry.DEFAULT, {})
        from launcher.executors.requests import requests
        from launcher.plan.sections.tunnel import tunnel_of  # slow to import, and a retry never gets here

        tunnel, name = tunnel_of(cluster), cluster["executor"]
        question = requests(name).question(cluster)
        key = tunnel, name, repr(question)
        if key not in self.seen:
            try:
                self.seen[key] = call(tunnel, inspect, name, question)
            except OSError as error:
                at_fault = "cluster.ssh_tunnel" if cluster.get("ssh_tunnel") else "cluster"
                raise Refused(Problem(at_fault, f"{error}.")) from None
        self.last, self.last_executor = self.seen[key], name
        return self.last
