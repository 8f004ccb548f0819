"""The page as one document, whose policy allows its own style and script and nothing else."""

import base64
import hashlib
from pathlib import Path

import jinja2

from kvwatch.agent.status import document, text, victims
from kvwatch.agent.status.reader import StatusReader
from kvwatch.agent.status.web import cards, timeline
from kvwatch.agent.status.web.offenders import Offenders

_HERE = Path(__file__).parent
_TABLES = ("Nodes", "Silences")


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class StatusPage:
    def __init__(self, reader: StatusReader, offenders: Offenders) -> None:
        self._reader = reader
        self._offenders = offenders
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE),
            autoescape=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {
            "moment": text.moment,
            "number": "{:,}".format,
            "victims": victims.summary,
        }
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
        snapshot, details = self._reader.in_full()
        now, seen = document.describe(snapshot, details), cards.of_engines(snapshot)
        shown = cards.of_models(now)
        order = {card.status["name"]: place for place, card in enumerate(shown)}
        warnings = text.warnings(now)
        return self._templates.get_template("page.html").render(
            style=self._style,
            script=self._script,
            now=now,
            modes=text.modes(now),
            verdict=cards.headline(shown, warnings),
            warnings=warnings,
            models=shown,
            offenders=self._offenders.latest(now),
            engines=sorted(seen, key=lambda engine: order.get(engine.watched.model, 0)),
            preflight=cards.preflight(snapshot),
            gpus=snapshot.gpus,
            gpu_problem=snapshot.gpu_problem,
            rounds=snapshot.canary.history,
            timeline=timeline.entries(self._reader.db, now),
            tables=[s for s in text.sections(now) if s.title in _TABLES and s.rows],
        )
