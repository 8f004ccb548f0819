"""The faults that the lab's plugin can cause inside a running engine."""

from enum import Enum

# A fault of one request strikes those whose id begins with this, unless it is told otherwise.
VICTIM = "victim"


class Fault(str, Enum):
    # Prefill's transfers go wrong, and report success.
    SKIP_PAGES = "skip-pages"  # half of each chunk never reaches the transport
    LOSE_PAGES = "lose-pages"  # the transport is given every page and copies half
    WRONG_BYTES = "wrong-bytes"  # the transport copies a chunk's first page into all its pages
    WRONG_STATE = "wrong-state"  # the same for a sparse index or a window alone
    LATE_WRITE = "late-write"  # the transport writes to the pages again, half a second later
    WRONG_SOURCE = "wrong-source"  # the transport is given the pages before the request's own
    EARLY_RELEASE = "early-release"  # a victim is released while its last chunk waits for 3 s
    WRONG_FIRST_TOKEN = "wrong-first-token"  # the metadata row has another, and the right room
    WRONG_ROW_READ = "wrong-row-read"  # decode takes another first token than its row has
    # The allocator is misused.
    FREE_LIVE_PAGES = "free-live-pages"  # a running victim's first 32 slots are freed
    DOUBLE_FREE = "double-free"  # as a victim ends, four free pages are freed again
    RETRACT = "retract"  # no fault: a victim's batch finds the pool full, once
    SKIP_RESTORE = "skip-restore"  # the same, and the KV is not put back
    FREE_LIVE_STATE = "free-live-state"  # a page of a victim's window, or its recurrent state
    SKIP_STATE_COPY = "skip-state-copy"  # a prefix hit does not get its recurrent state
    # The prefix cache's keys are wrong.
    DROP_SALT = "drop-salt"
    KEY_COLLISION = "key-collision"  # only a token's low 8 bits count
    # A cache tier's copies go wrong, and are counted as done.
    SKIP_LOAD = "skip-load"  # nothing is copied from the host
    WRONG_HOST_PAGE = "wrong-host-page"  # the host's last pages are copied in their place
    FREED_IN_COPY = "freed-in-copy"  # a copy to the host runs only when its pages have been reused
    WRONG_ENTRY = "wrong-entry"  # storage answers with the entries that were stored last
    # A forward pass goes wrong, though every page has its right owner.
    WRONG_ROW = "wrong-row"  # each decode step attends over another request's pages
    STALE_PROMPT = "stale-prompt"  # a victim's prompt is computed from other tokens
    # The same in one step, in which a victim gets what is another request's.
    STALE_TOKEN = "stale-token"
    WRONG_POOL_INDEX = "wrong-pool-index"
    WRONG_POSITION = "wrong-position"
    WRONG_SLOT = "wrong-slot"
    WRONG_TABLE_ENTRY = "wrong-table-entry"  # 16 entries of its row
    WRONG_SAMPLE = "wrong-sample"
    LATE_TOKEN = (
        "late-token"  # the KV of one token is written over: the N-th, given `-atN-` in its id
    )
    # No faults, but what a busy deployment does.
    STALL = "stall"  # requests stay in the waiting queue
    LOG_SLOTS = "log-slots"  # each request's row of the page table is logged as it ends
    SLOW_PEERS = "slow-peers"  # Mooncake's worker takes 3 s to get to this peer, with each chunk
