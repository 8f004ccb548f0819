"""Gives a request its alias on the way to the scheduler, and takes it off the output."""

import contextvars
import functools
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.hooks import Instead
from kvwatch.engine_hooks.runtime.tenants import TenantSource
from kvwatch.engine_hooks.sglang import facts, front_ends
from kvwatch.engine_hooks.sglang.record import record_of

# For the further samples of a request, which are opened without it.
_tenant = contextvars.ContextVar[str | None]("kvwatch_tenant", default=None)


def gives_aliases(options: Mapping[str, Any], has_hooks: bool) -> bool:
    """An encoder finds its request by the bare id, and the other front ends have no hooks."""
    has_other_front = options.get("grpc_mode") or options.get("smg_grpc_mode")
    return has_hooks and not (
        options.get("language_only") or has_other_front or front_ends.uses_rust_server()
    )


def _body(request: Any) -> object:
    """One route drops the parsed body."""
    if (parsed := getattr(request, "_json", None)) is None and request.url.path == "/generate":
        return json.loads(request._body)
    return parsed


class IdHooks:
    """In the process that tokenizes. A request's alias is kept on the engine's state for it."""

    def __init__(self, tenants: TenantSource | None, is_whole: Callable[[], bool]) -> None:
        """Unless all its hooks have attached, an alias might never be taken off."""
        self._tenants = tenants
        self._is_whole = is_whole
        self._used = request_ids.UsedIds()
        self._states = weakref.WeakValueDictionary[str, Any]()

    @functools.cached_property
    def _workers(self) -> int:
        """0 where no request may have an alias."""
        options = facts.read_options()
        return int(options["tokenizer_worker_num"]) * gives_aliases(options, self._is_whole())

    def after_open_request(self, _result: Any, manager: Any, obj: Any, request: Any = None) -> None:
        if not self._workers:
            return
        if self._tenants and hasattr(request, "headers"):
            _tenant.set(self._tenants.read(request.headers, lambda: _body(request)))
        # Workers know nothing of each other's ids, and share one detokenizer.
        is_shared, tenant = self._workers > 1, _tenant.get()
        for rid in [obj.rid] if isinstance(obj.rid, str) else obj.rid:
            if self._used.use(rid) or tenant or is_shared:
                state = manager.rid_to_state[rid]
                state._kvwatch = (rid, request_ids.alias(rid, tenant))
                self._states[state._kvwatch[1]] = state

    def before_dispatch(self, manager: Any, message: Any) -> Instead | None:
        if not self._states:
            return None
        batch = getattr(message, "batch", None)
        changes = [
            (req, *named)
            for req in (batch if isinstance(batch, list) else [message])
            if hasattr(req, "input_ids")
            and (named := getattr(manager.rid_to_state.get(req.rid), "_kvwatch", None))
        ]

        def dispatch(original: Callable[..., Any]) -> Any:
            for req, _, name in changes:
                req.rid = name
            try:
                return original(manager, message)
            finally:
                for req, rid, _ in changes:
                    req.rid = rid

        return Instead(dispatch) if changes else None

    def before_early_abort(self, table: Any, rid: str | None) -> Instead:
        """The workers' router keeps an abort that has overtaken its request, by the bare id."""
        bare = request_ids.split(rid)[0] if rid and self._workers else rid
        return Instead(lambda original: original(table, bare))

    before_drop_abort = before_early_abort

    def before_output(self, manager: Any, recv_obj: Any) -> None:
        if self._workers:
            names = recv_obj.rids
            recv_obj.rids = [self._addressee(manager, name) for name in names]
            for ending in zip(recv_obj.finished_reasons, names, recv_obj.rids, strict=False):
                if ending[0]:
                    _rename(*ending)

    def before_hear_abort(self, manager: Any, recv_obj: Any) -> None:
        """The engine also calls this itself, by the bare id, for a request not yet sent."""
        is_unsent = not getattr(manager.rid_to_state.get(recv_obj.rid), "dispatched", True)  # 1.0
        if self._workers and isinstance(name := recv_obj.rid, str) and not is_unsent:
            recv_obj.rid = self._addressee(manager, name)
            _rename(recv_obj.finished_reason, name, recv_obj.rid)

    def _addressee(self, manager: Any, name: str) -> str:
        """The id whose state is to get this output, or one that has none."""
        states = manager.rid_to_state
        if (state := states.get(name)) is not None and not hasattr(state, "_kvwatch"):
            return name
        if (aliased := self._states.get(name)) and states.get(
            rid := aliased._kvwatch[0]
        ) is aliased:
            return str(rid)
        self._used.use(name)
        return name if state is None else request_ids.alias(name)


def _rename(ending: Any, name: str, rid: str) -> None:
    if isinstance(ending, dict) and isinstance(message := ending.get("message"), str):
        ending["message"] = message.replace(name, rid)


class AliasHooks:
    """In a scheduler whose front end `gives_aliases`. Elsewhere one would be a client's forgery."""

    def after_arrive(self, _result: Any, req: Any, *_: Any, **__: Any) -> None:
        record = record_of(req)
        record.id, record.tenant = request_ids.split(record.id)

    def before_next_turn(self, session: Any, req: Any, *_: Any, **__: Any) -> None:
        """A session's turn names an earlier one by its bare id."""
        params = req.session_params
        turns = session.turns if hasattr(session, "turns") else session.req_nodes  # 1.0
        if params.rid is not None:
            same = (name for name in reversed(turns) if request_ids.split(name)[0] == params.rid)
            params.rid = next(same, params.rid)
