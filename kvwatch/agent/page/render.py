"""The page as one document, whose policy allows its own style and script and nothing else."""

import base64
import hashlib
from pathlib import Path

import jinja2

from kvwatch.agent import summary
from kvwatch.agent.page import engines, models, timeline
from kvwatch.agent.page.offenders import Offenders
from kvwatch.agent.service import Agent
from kvwatch.agent.views import status

_HERE = Path(__file__).parent
_TABLES = ("Nodes", "Silences")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Page:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._offenders = Offenders(agent)
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE),
            autoescape=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {"moment": summary.moment, "number": "{:,}".format}
        self._style, self._script = (
            (_HERE / name).read_text(encoding="utf-8") for name in ("page.css", "page.js")
        )
        self.headers = {
            "Content-Security-Policy": (
                f"default-src 'none'; style-src {_allowed(self._style)};"
                f" script-src {_allowed(self._script)}; connect-src 'self'; img-src data:;"
                " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
            ),
            "Cache-Control": "no-store",
            "Referrer-Policy": "same-origin",
        }

    def render(self) -> str:
        agent = self._agent
        now = status.describe(agent)
        seen = engines.describe(agent)
        cards = models.describe(now)
        order = {card.status["name"]: place for place, card in enumerate(cards)}
        warnings = summary.warnings(now)
        return self._templates.get_template("page.html").render(
            style=self._style,
            script=self._script,
            now=now,
            modes=summary.modes(now),
            verdict=models.verdict(cards, warnings),
            warnings=warnings,
            models=cards,
            offenders=self._offenders.latest(now),
            engines=sorted(seen, key=lambda engine: order.get(engine.watched.model, 0)),
            preflight=engines.preflight(agent),
            gpus=agent.gpus.all(),
            gpu_problem=agent.gpus.problem,
            rounds=list(agent.canary.history),
            timeline=timeline.entries(agent, now),
            tables=[s for s in summary.sections(now) if s.title in _TABLES and s.rows],
        )
