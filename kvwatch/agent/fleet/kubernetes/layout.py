"""How a fleet's keys are laid out as ConfigMaps: one each, found by name and by label."""

import base64
import gzip
import hashlib
import re
import zlib
from dataclasses import dataclass
from urllib.parse import unquote

from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

from kvwatch.agent.fleet.store import SHARED, Entry

FLEET, FOLDER, LEASE = "kvwatch/fleet", "kvwatch/folder", "kvwatch/lease"
_KEY, _VALUE, _PACKED = "key", "value", "value.gz"
# A ConfigMap holds 1 MiB. Up to this size a value stays text, for a person with kubectl.
_LONGEST_TEXT = 64 << 10
_MAX_UNPACKED_BYTES = 64 << 20
_GZIP = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Layout:
    # Every key begins with it.
    root: str

    @property
    def labels(self) -> dict[str, str]:
        """Of all the fleet's objects."""
        deployment = self.root.rstrip("/").rpartition("/")[2]
        return {"app.kubernetes.io/managed-by": "kvwatch", FLEET: _name(deployment, self.root)}

    @property
    def everything(self) -> str:
        return f"{FLEET}={self.labels[FLEET]}"

    @property
    def answers(self) -> str:
        return f"{self.everything},{FOLDER}!={self._folder(self.root + SHARED)}"

    def under(self, prefix: str) -> str:
        return f"{self.everything},{FOLDER}={self._folder(prefix)}"

    def on_lease(self, lease: str) -> str:
        return f"{self.everything},{LEASE}={lease}"

    def name(self, key: str) -> str:
        return "kvwatch-" + _name(key.removeprefix(self.root).removeprefix(SHARED), key)

    def config_map(self, key: str, value: bytes, lease: str | None, revision: int = 0) -> ConfigMap:
        """It has no owner, so nothing deletes it with a pod or a workload."""
        labels = self.labels | {FOLDER: self._folder(key)} | ({LEASE: lease} if lease else {})
        version = str(revision) if revision else None
        metadata = ObjectMeta(name=self.name(key), labels=labels, resourceVersion=version)
        if len(value) <= _LONGEST_TEXT and value.isascii():
            return ConfigMap(metadata=metadata, data={_KEY: key, _VALUE: value.decode()})
        packed = base64.b64encode(gzip.compress(value, mtime=0)).decode()
        return ConfigMap(metadata=metadata, data={_KEY: key}, binaryData={_PACKED: packed})

    def key_of(self, found: ConfigMap) -> str | None:
        """None for a copy under another name, and for one whose key or labels were edited."""
        key, labels = (found.data or {}).get(_KEY, ""), metadata(found).labels or {}
        is_whole = (
            key.startswith(self.root)
            and metadata(found).name == self.name(key)
            and (labels.get(FLEET), labels.get(FOLDER)) == (self.labels[FLEET], self._folder(key))
        )
        return key if is_whole else None

    def _folder(self, key: str) -> str:
        if key.startswith(self.root + SHARED):
            return SHARED.rstrip("/")
        folder = key.rpartition("/")[0]
        return _name(folder.removeprefix(self.root), folder)


def metadata(found: ConfigMap) -> ObjectMeta:
    return found.metadata or ObjectMeta()


def revision_of(found: ConfigMap) -> int:
    return int(metadata(found).resourceVersion or "")


def entry(key: str, found: ConfigMap) -> Entry:
    """A damaged value is empty, and so is reported and mended as any unreadable record is."""
    value = (found.data or {}).get(_VALUE, "").encode()
    if not value and (packed := (found.binaryData or {}).get(_PACKED)):
        try:
            unpacker = zlib.decompressobj(_GZIP)
            value = unpacker.decompress(base64.b64decode(packed), _MAX_UNPACKED_BYTES)
        except (ValueError, zlib.error):
            value = b""
    return Entry(key, value, revision_of(found), (metadata(found).labels or {}).get(LEASE))


def _name(shown: str, identity: str) -> str:
    """Valid as a name and as a label's value. The words are for people; the digest tells apart."""
    words = re.sub("[^a-z0-9]+", "-", unquote(shown).lower())[:36].strip("-")
    return f"{words}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}".lstrip("-")
