"""A `Store` in the Kubernetes API. A key's revision is its ConfigMap's resource version."""

import collections
import contextlib
import datetime
from collections.abc import Iterator
from dataclasses import dataclass

from lightkube.models.coordination_v1 import LeaseSpec
from lightkube.models.core_v1 import ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.coordination_v1 import Lease
from lightkube.resources.core_v1 import ConfigMap

from kvwatch.agent.fleet.kubernetes.api import (
    AbsentError,
    Api,
    ConflictError,
    ExistsError,
    SilenceError,
)
from kvwatch.agent.fleet.kubernetes.layout import Layout, entry, metadata, revision_of
from kvwatch.agent.fleet.store import ANSWERS, SHARED, CompactedError, Entry, StoreError
from kvwatch.agent.model.node import new_id

# In time-outs. The keeper writes once in each, so a watch that hears nothing for two may be dead.
_PATIENCE = 2
# After so many of those in a row another keeper would have been heard, so the server is behind.
_MOST_SILENCES = 3
# In time-outs: one list holds the whole fleet's records.
_LONG_LIST = 5


@dataclass(frozen=True)
class Renewal:
    """A Lease as it was last renewed."""

    lease: str
    version: str
    seconds: int


class KubernetesStore:
    """The API server ends no Lease by itself. A `Keeper` does."""

    def __init__(self, api: Api, root: str, holder: str, timeout_s: float) -> None:
        self._api = api
        self._layout = Layout(root)
        self._holder = holder
        self._timeout_s = timeout_s
        # By name: the key and uid of each shared ConfigMap.
        self._seen: dict[str | None, tuple[str, str | None]] = {}
        # How many watches have opened since a change was last heard.
        self._unheard = 0
        self.is_deaf = False
        self._unwanted: collections.deque[str] = collections.deque()

    def close(self) -> None:
        self._api.close()

    def read(self, prefix: str) -> tuple[list[Entry], int]:
        is_shared = prefix == self._layout.root + SHARED
        found, revision = self._api.find(
            ConfigMap,
            labels=self._layout.under(prefix),
            timeout_s=self._timeout_s * (_LONG_LIST if is_shared else 1),
        )
        with self._api.understood():
            whole = {key: each for each in found if (key := self._layout.key_of(each))}
            if is_shared:
                self._seen = {metadata(c).name: (key, metadata(c).uid) for key, c in whole.items()}
            return [entry(key, each) for key, each in whole.items()], revision

    def watch(self, prefix: str, after: int) -> Iterator[list[Entry]]:
        labels, has_heard = self._layout.under(prefix), False
        try:
            with self._api.understood():
                for changes in self._api.watch(
                    ConfigMap, labels, after, _PATIENCE * self._timeout_s
                ):
                    if changes:
                        self._unheard, self.is_deaf, has_heard = 0, False, True
                    else:
                        self._unheard += 1
                    yield [e for is_gone, found in changes for e in self._change(is_gone, found)]
        except CompactedError:
            # That is no silence, and the next watch starts from a new list.
            self._unheard = self._unheard if self.is_deaf else 0
            raise
        except SilenceError:
            if self._unheard and self._unheard % _MOST_SILENCES == 0:
                raise
        else:
            if not has_heard:  # or the caller would open one after another without a pause
                raise StoreError("the API server ended the watch")
        finally:
            self.is_deaf = self._unheard >= _MOST_SILENCES

    def put(self, key: str, value: bytes, lease: str | None = None) -> None:
        api, new = self._api, self._layout.config_map(key, value, lease)
        if metadata(new).name in self._seen:
            with contextlib.suppress(AbsentError):
                api.replace(new)
                return
        try:
            api.create(new)
        except ExistsError:
            api.replace(new)

    def swap(
        self, key: str, revision: int, value: bytes, lease: str | None = None
    ) -> tuple[bool, Entry]:
        api, layout = self._api, self._layout
        with api.understood():
            try:
                new = layout.config_map(key, value, lease, revision)
                return True, self._note(key, api.replace(new) if revision else api.create(new))
            except ConflictError:
                pass
            except AbsentError:
                if not revision:  # it is the namespace that is absent
                    raise
            found, now = api.find(ConfigMap, name=layout.name(key))
            if not found:
                return False, Entry(key, None, now)
            held = entry(key, found[0])
            if layout.key_of(found[0]) is None:
                # No watch shows it as it is, and it keeps the name from any other.
                mended = layout.config_map(key, held.value or b"", held.lease, held.revision)
                held = self._note(key, api.replace(mended))
            return False, held

    def delete(self, key: str) -> None:
        self._api.delete(ConfigMap, self._layout.name(key))

    def delete_under(self, prefix: str) -> None:
        """That is one call for each node, which the caller need not wait for. See `tidy`."""
        if prefix not in self._unwanted:
            self._unwanted.append(prefix)

    def delete_answers_without(self, questions: str) -> None:
        """Those whose question is not in that shared folder. They too go with `tidy`."""
        layout, answers = self._layout, self._layout.root + ANSWERS
        found, _ = self._api.find(
            ConfigMap, labels=layout.answers, timeout_s=self._timeout_s * _LONG_LIST
        )
        keys = [key for each in found if (key := layout.key_of(each)) and key.startswith(answers)]
        for asked in {key.removeprefix(answers).partition("/")[0] for key in keys}:
            # The server is asked, since a watch may not have heard of a new question yet.
            name = layout.name(f"{layout.root}{SHARED}{questions}{asked}")
            if not self._api.find(ConfigMap, name=name)[0]:
                self.delete_under(f"{answers}{asked}/")

    def tidy(self) -> None:
        while self._unwanted:
            self._delete_all(self._layout.under(self._unwanted[0]))
            self._unwanted.popleft()

    def grant(self, seconds: int) -> str:
        name = f"kvwatch-{new_id()}"
        spec = LeaseSpec(holderIdentity=self._holder, leaseDurationSeconds=seconds)
        new = Lease(metadata=ObjectMeta(name=name, labels=self._layout.labels), spec=spec)
        self._api.create(new)
        return name

    def renew(self, lease: str) -> bool:
        """The time is there to change the Lease's version. Nobody compares it with a clock."""
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        try:
            # A replace would bring back a Lease that has been ended.
            self._api.patch(Lease, lease, {"spec": {"renewTime": now}})
        except AbsentError:
            return False
        return True

    def revoke(self, lease: str) -> None:
        self._api.delete(Lease, lease)
        self.delete_keys_of(lease)

    def renewals(self) -> list[Renewal]:
        found, _ = self._api.find(Lease, labels=self._layout.everything)
        return [
            Renewal(
                lease.metadata.name or "",
                lease.metadata.resourceVersion or "",
                (lease.spec and lease.spec.leaseDurationSeconds) or 0,
            )
            for lease in found
            if lease.metadata
        ]

    def expire(self, last: Renewal) -> bool:
        """False if it has been renewed after all."""
        return self._api.delete(Lease, last.lease, last.version)

    def delete_keys_of(self, lease: str) -> None:
        self._delete_all(self._layout.on_lease(lease))

    def try_a_write(self) -> None:
        """Raises if a role, a quota or an admission policy would refuse a new key."""
        probe = self._layout.config_map(f"{self._layout.root}{SHARED}probe", b"?", None)
        self._api.create(probe, dry_run=True)

    def reference(self, key: str) -> ObjectReference:
        name = self._layout.name(key)
        _, uid = self._seen.get(name, (key, None))
        return ObjectReference(
            apiVersion="v1", kind="ConfigMap", namespace=self._api.namespace, name=name, uid=uid
        )

    def _delete_all(self, labels: str) -> None:
        """A key that has meanwhile been written again stays, as under another lease."""
        found, _ = self._api.find(ConfigMap, labels=labels)
        # Should this be cut short, it is by a shared key that the keeper knows of the rest.
        for each in map(metadata, sorted(found, key=lambda c: metadata(c).name in self._seen)):
            self._api.delete(ConfigMap, each.name or "", each.resourceVersion)

    def _change(self, is_gone: bool, found: ConfigMap) -> Iterator[Entry]:
        key = self._layout.key_of(found)
        if key and not is_gone:
            yield self._note(key, found)
            return
        # One that was edited beyond recognition is gone too, so that an agent writes it again.
        known, _ = self._seen.pop(metadata(found).name, (key, None))
        if known:
            yield Entry(known, None, revision_of(found))

    def _note(self, key: str, found: ConfigMap) -> Entry:
        self._seen[metadata(found).name] = (key, metadata(found).uid)
        return entry(key, found)
