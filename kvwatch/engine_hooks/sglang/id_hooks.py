"""Gives a request its alias on the way to the scheduler, and takes it off the output."""

import collections
import contextvars
import functools
import weakref
from collections.abc import Callable
from typing import Any

from kvwatch.engine_hooks.runtime import request_ids
from kvwatch.engine_hooks.runtime.hooks import Instead
from kvwatch.engine_hooks.runtime.tenants import TenantSource
from kvwatch.engine_hooks.sglang import facts

# For the further samples of a request, which are opened without it.
_tenant = contextvars.ContextVar[str | None]("kvwatch_tenant", default=None)
_REMEMBERED_TURNS = 16_384


class IdHooks:
    """In the process that tokenizes. A request's alias is kept on the engine's state for it."""

    def __init__(self, tenants: TenantSource | None, is_whole: Callable[[], bool]) -> None:
        """Unless all its hooks have attached, an alias might never be taken off."""
        self._tenants = tenants
        self._is_whole = is_whole
        self._used = request_ids.UsedIds()
        self._states = weakref.WeakValueDictionary[str, Any]()
        # A session's later turn names an earlier one by its id.
        self._turns = collections.OrderedDict[tuple[str, str], str]()

    @functools.cached_property
    def _workers(self) -> int:
        """0 where no request may have an alias. An encoder finds its request by the bare id."""
        options = facts.read_options()
        is_possible = self._is_whole() and not options.get("language_only")
        return int(options["tokenizer_worker_num"]) if is_possible else 0

    def after_open_request(self, _result: Any, manager: Any, obj: Any, request: Any = None) -> None:
        if not self._workers:
            return
        if self._tenants and hasattr(request, "headers"):
            _tenant.set(self._tenants.read(request.headers, getattr(request, "_json", None)))
        # Workers know nothing of each other's ids, and share one detokenizer.
        is_shared = self._workers > 1
        has_session = bool(getattr(obj, "session_params", None))
        tenant = None if is_shared and has_session else _tenant.get()
        for rid in [obj.rid] if isinstance(obj.rid, str) else obj.rid:
            if self._used.use(rid) or tenant or (is_shared and not has_session):
                state = manager.rid_to_state[rid]
                state._kvwatch = (rid, request_ids.alias(rid, tenant))
                self._states[state._kvwatch[1]] = state

    def before_dispatch(self, manager: Any, message: Any) -> Instead | None:
        if not (self._states or self._turns):
            return None
        batch = getattr(message, "batch", None)
        changes: list[tuple[Any, str, str]] = []
        for req in batch if isinstance(batch, list) else [message]:
            if hasattr(req, "input_ids"):
                changes += self._renamings(manager, req)

        def dispatch(original: Callable[..., Any]) -> Any:
            for holder, _, name in changes:
                holder.rid = name
            try:
                return original(manager, message)
            finally:
                for holder, rid, _ in changes:
                    holder.rid = rid

        return Instead(dispatch) if changes else None

    def _renamings(self, manager: Any, req: Any) -> list[tuple[Any, str, str]]:
        named = getattr(manager.rid_to_state.get(req.rid), "_kvwatch", None)
        changes = [(req, *named)] if named else []
        if session := getattr(req, "session_params", None):
            if earlier := self._turns.get((session.id, session.rid)):
                changes.append((session, session.rid, earlier))
            if named:
                self._turns[session.id, req.rid] = named[1]
                if len(self._turns) > _REMEMBERED_TURNS:
                    self._turns.popitem(last=False)
        return changes

    def before_output(self, manager: Any, recv_obj: Any) -> None:
        if self._workers:
            recv_obj.rids = [self._addressee(manager, name) for name in recv_obj.rids]

    def before_hear_abort(self, manager: Any, recv_obj: Any) -> None:
        if self._workers and isinstance(recv_obj.rid, str):
            recv_obj.rid = self._addressee(manager, recv_obj.rid)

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
