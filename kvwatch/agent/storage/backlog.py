"""The findings that wait in the spool, numbered as the agent learns of them.

A trip speaks for every finding that was waiting when it was made, and those keep the mode that they
were found under. Both are noted as a *cut* in the numbers, so neither has to wait for the backlog.
"""

import collections
import contextlib
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kvwatch.agent.model.clocks import Clocks
from kvwatch.agent.model.state import ModelState
from kvwatch.agent.model.wire import Record
from kvwatch.agent.process.descriptors import with_reserve
from kvwatch.agent.process.urgency import urgent
from kvwatch.agent.storage.database import STORAGE_ERRORS, Database
from kvwatch.core.control import Mode
from kvwatch.core.folder import Folder
from kvwatch.core.messages import FormatError
from kvwatch.engines import hook_files

# Near the hooks' limit. They then keep findings in memory, and write them once there is room.
FULL = 9_000
_STRAGGLE_S = 60.0
_SAME_CLOCK_S = 1.0
_MAX_CUTS = 10
_NUMBERED_AT_ONCE = 2_000
_NAMESPACE, _KEY = "backlog", "cuts"


class Cut(Record):
    # The number of the last finding before it.
    last: int
    wall: float
    # The wall clock's lead over the steady one. If that changes, `wall` means nothing.
    lead: float


class ModeCut(Cut):
    # What was in force until then. While none is chosen, each model has its engines' mode.
    chosen: Mode | None
    shown: dict[str, Mode]


class TripCut(Cut):
    page: str | None
    origin: str
    serial: int

    def is_cleared(self, state: ModelState) -> bool:
        mark = state.cleared.get(self.origin)
        return mark is not None and mark.serial >= self.serial

    def is_in(self, state: ModelState) -> bool:
        """A crash may have lost the trip, and kept the cut."""
        trip = state.trips.get(self.origin)
        return self.is_cleared(state) or (trip is not None and trip.serial >= self.serial)


class _Saved(Record):
    # A name cannot hold a slash, so one stands between them.
    names: str
    numbers: str
    modes: list[ModeCut]
    trips: dict[str, list[TripCut]]
    was_full: bool


@dataclass(frozen=True)
class Place:
    number: int
    # None for a finding of the agent's own.
    file: str | None = None


class Backlog:
    def __init__(self, folder: Folder, db: Database, clocks: Clocks) -> None:
        self.listed_at = float("-inf")
        self._spool = folder.spool
        self._db = db
        self._clocks = clocks
        self._lock = threading.Lock()
        self._last = 0
        self._numbers: dict[str, int] = {}
        # Not skimmed yet, the newest last: files that the kernel told of, and that a listing found.
        self._announced: list[str] = []
        self._found: list[str] = []
        self._unread: collections.deque[str] = collections.deque()
        self._postponed: list[str] = []
        # Until when the hooks may write what they held back, and the last that came by then.
        self._full_until = float("-inf")
        self._last_straggler = 0
        # The lists are replaced whole, so readers need no lock.
        self._modes: list[ModeCut] = []
        self._trips: dict[str, list[TripCut]] = {}
        self._is_saved = False
        with contextlib.suppress(KeyError, ValueError, FormatError):
            self._restore(_Saved.decode(db.records(_NAMESPACE)[_KEY]))

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def is_skimmed(self) -> bool:
        return not (self._announced or self._found)

    @property
    def is_read(self) -> bool:
        return not self._unread

    def announce(self, names: Iterable[str]) -> None:
        names = [name for name in names if name.endswith(".json")]
        with self._lock:
            self._number(names)
            self._announced += names

    def look(self) -> None:
        """List the spool."""
        with urgent():
            listed = with_reserve(lambda: hook_files.names_in(self._spool))
            self.listed_at = self._clocks.steady()
            if len(listed) >= FULL:
                self._full_until = self.listed_at + _STRAGGLE_S
            new = sorted(n for n in listed if n not in self._numbers and n.endswith(".json"))
            for first in range(0, len(new), _NUMBERED_AT_ONCE):
                with self._lock:
                    self._found += self._number(new[first : first + _NUMBERED_AT_ONCE])
        with self._lock:
            if not self._unread:
                self._unread.extend(self._postponed)
                self._postponed = []

    def without_a_file(self) -> Place:
        with self._lock:
            self._last += 1
            return Place(self._last)

    def next_to_skim(self) -> Place | None:
        """The newest."""
        with self._lock:
            while names := self._announced or self._found:
                if number := self._numbers.get(name := names.pop()):
                    return Place(number, name)
        return None

    def next_to_read(self) -> Place | None:
        """The oldest. It is not offered again, unless it is postponed."""
        with self._lock:
            while self._unread:
                if number := self._numbers.get(name := self._unread.popleft()):
                    return Place(number, name)
        return None

    def postpone(self, name: str) -> None:
        with self._lock:
            self._postponed.append(name)

    def forget(self, name: str) -> None:
        with self._lock:
            self._numbers.pop(name, None)

    def cut_mode(self, chosen: Mode | None, shown: Mapping[str, Mode]) -> None:
        cut = ModeCut(**self.now().model_dump(), chosen=chosen, shown=dict(shown))
        self._modes = [*self._modes, cut][-_MAX_CUTS:]

    def cut_trip(self, state: ModelState, cut: TripCut) -> None:
        """It takes the place of its page's last one, unless an enable lies between them."""
        kept = [
            old
            for old in self._trips.get(state.name, ())
            if old.page != cut.page or old.is_cleared(state)
        ]
        self._trips[state.name] = [*kept, cut][-_MAX_CUTS:]

    def now(self) -> Cut:
        wall = self._clocks.wall()
        return Cut(last=self._last, wall=wall, lead=wall - self._clocks.steady())

    def mode_cut_after(self, place: Place, time: float) -> ModeCut | None:
        return next((cut for cut in self._modes if self._is_before(cut, place, time)), None)

    def trip_cuts_after(self, model: str, place: Place, time: float) -> list[TripCut]:
        return [cut for cut in self._trips.get(model, ()) if self._is_before(cut, place, time)]

    def save(self) -> None:
        """So that a restart undoes no enable, and judges nothing by a later mode."""
        with self._lock:
            numbers, trips = dict(self._numbers), dict(self._trips)
        if numbers:
            saved = _Saved(
                names="/".join(numbers),
                numbers="/".join(map(str, numbers.values())),
                modes=self._modes,
                trips=trips,
                was_full=min(numbers.values()) <= self._last_straggler,
            )
            self._db.save_record(_NAMESPACE, _KEY, saved)
            self._is_saved = True

    def tidy(self) -> None:
        if self._is_saved and not self._numbers:
            with contextlib.suppress(*STORAGE_ERRORS):
                self._db.save_record(_NAMESPACE, _KEY, None)
                self._is_saved = False

    def _restore(self, saved: _Saved) -> None:
        names = saved.names.split("/")
        self._numbers = dict(zip(names, map(int, saved.numbers.split("/")), strict=True))
        self._modes, self._trips, self._is_saved = saved.modes, dict(saved.trips), True
        cuts = [*saved.modes, *(cut for cuts in saved.trips.values() for cut in cuts)]
        self._last = max([*self._numbers.values(), *(cut.last for cut in cuts)])
        self._found, self._unread = names, collections.deque(names)
        if saved.was_full:
            self._full_until = self._clocks.steady() + _STRAGGLE_S
            self._last_straggler = self._last

    def _number(self, names: list[str]) -> list[str]:
        new = [name for name in dict.fromkeys(names) if name not in self._numbers]
        self._numbers.update(
            zip(new, range(self._last + 1, self._last + 1 + len(new)), strict=True)
        )
        self._last += len(new)
        self._unread.extend(new)
        now = self._clocks.steady()
        if len(self._numbers) >= FULL:
            self._full_until = now + _STRAGGLE_S
        if now < self._full_until:
            self._last_straggler = self._last
        return new

    def _is_before(self, cut: Cut, place: Place, time: float) -> bool:
        """Only behind a full spool does a finding's own time count, as a clock may be wrong."""
        if place.number <= cut.last:
            return True
        if place.file is None or place.number > self._last_straggler:
            return False
        wall = self._clocks.wall()
        # The lead starts anew with each run, and shows no clock that was set between two.
        is_same_clock = abs(wall - self._clocks.steady() - cut.lead) < _SAME_CLOCK_S
        return is_same_clock and time <= cut.wall <= wall
