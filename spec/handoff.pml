/* Two prefill nodes hand one request each to a decode node, whose pages are reused uncleared.
 *
 * The property: no token is emitted from a page that was not written for that request.
 *
 * A prompt fills one page, its head, and part of a second, its tail, which decoding goes on to
 * fill. The transport and the release of pages are SGLang's. The guards are kvwatch's, and each
 * names the file that it stands for.
 */

mtype = { give, reserve, reject, lose, send, land, done, poll, abort, ack, release, time_out,
          wait, expire, join, launch, result, idle };

#include "events.pml"

#define PAGES 4
/* The sweep takes this many rounds to cover the pool. */
#define ROUNDS 2
#define NOBODY 2
/* Another customer of a prefill node. */
#define STRANGER 3

/* ---- Settings: the faults ---- */

bool stubs;      /* prefill may reject a prompt, and send a one-token stub as if it were whole */
byte loses;      /* prefill may reuse the second request's head before the transport reads it */
#define FREED    1  /* the page is freed under the request */
#define RELEASED 2  /* the request is released too soon */
byte aborts;     /* what decode does with an aborted request's pages */
#define NEVER      0
#define AT_ONCE    1  /* deferred release is off */
#define ON_ACK     2  /* it is on, and every acknowledgement comes in time */
#define OR_TIMEOUT 3
byte overtakes;  /* how far "done" can be ahead of the row and the bytes */
#define WITHIN_GRACE 1
#define BEYOND_GRACE 2
byte extent;     /* what a stray write changes */
#define WHOLE_PAGE 0  /* as a transfer does */
#define ONE_TOKEN  1  /* of the prompt, in every buffer, and not the page's first */
#define FEW_WORDS  2  /* that no sample reads */
byte windows;    /* when a stray write may land; these six cover every moment */
#define HARMLESS 1   /* in a page or row that is free, or that its owner has yet to write */
#define LANDED   2   /* over the owner's own write, before the gate's verdict */
#define QUEUED   4   /* in the head, between the verdict and the first decode step */
#define SETTLING 8   /* in the head, from that step until a seal that is put off */
#define DECODING 16  /* in the head, after that */
#define FILLING  32  /* in the tail, after the verdict */
#define ANY_TIME 63
#define WATCHED  64  /* across those: in a page of which the watch has had its first look */
byte expires;    /* how soon the watch may run out */
#define AFTER_WRITES 0  /* once the last stray write has landed */
#define WHENEVER     1
bool aligned;    /* the second prompt has no tail: its first step begins one. Needs WHOLE_PAGE. */
bool stalls;     /* the first request's writes wait for its release; for simulations */

/* ---- Settings: the guards ---- */

byte mode;
#define OFF     0
#define OBSERVE 1
#define ENFORCE 2
byte checksum;   /* OFF, which also ends the seals, or: */
#define SAMPLED 1
#define FULL    2
byte stamps;     /* what prefill's stamp has */
#define NOTHING 0    /* prefill has no hooks */
#define COUNT   1    /* the layouts differ, or prefill's checksum is off */
#define DIGEST  2
byte every;      /* steps from one round of the sweep to the next */
bool watches;    /* an unacknowledged transfer's pages are checked after every pass */
bool tracks;     /* prefill has a ledger */

/* ---- Settings: the claims ---- */

byte claims;
#define CLEAN    1   /* the property */
#define BOUNDED  2   /* no request gets more than `limit` tokens that break it */
#define REPORTED 4   /* a request that got one is named in a finding */
#define STOPPED  8   /* and is failed */
#define SPARED   16  /* there is no finding but unsafe_release */
#define QUIET    32  /* there is none at all, and no release is counted as unsafe */
#define WARNED   64  /* every stray write follows a release that was counted as unsafe */
#define VACUOUS  128 /* it never happens that both are served, the second from a reused page */
byte limit;

/* ---- State ---- */

#define HEAD 0
#define TAIL 1
#define ROW  2

byte writer[PAGES] = NOBODY;  /* whose KV a page holds; at first an earlier customer's */
byte speck[PAGES];            /* but for a stray write of this extent */
byte owner[PAGES] = NOBODY;
byte room[2] = NOBODY;        /* whose metadata a row holds; NOBODY when zeroed */
byte row_owner[2] = NOBODY;

/* A request's stage on decode. */
#define NEW      0
#define RESERVED 1
#define HELD     2  /* aborted, and its pages not yet released */
#define ADMITTED 3
#define RUNNING  4
#define ENDED    5
#define FAILED   6

/* Findings, as a set. */
#define UNWRITTEN_PAGES   1
#define MISPAIRED_REQUEST 2
#define REQUEST_MISMATCH  4
#define CHECKSUM_MISMATCH 8
#define LATE_WRITE        16
#define UNSAFE_RELEASE    32
#define FOREIGN_PAGE      64
/* The gate's other two answers. */
#define PASS    0
#define NOT_YET 128

/* The gate's two seconds of patience. */
#define TICKING 1
#define OVER    2

typedef Request {
    byte stage;
    byte pages;        /* how many it has been given */
    byte page[2];
    byte row;
    /* Prefill and the wire. */
    byte stub;         /* the finding that its stub deserves */
    bool lost;         /* its head on prefill holds a stranger's KV */
    byte flying;       /* the parts that are sent and have not landed */
    bool sent; bool said_done; bool acked;
    /* The gate. */
    byte grace;
    /* The ledger. */
    bool stepped;
    bool unsettled;    /* bytes may still be landing, so nothing is sealed yet */
    bool sealed;
    byte seal;
    bool suspect;      /* a check has failed on the device, and the host has yet to hear */
    bool accused;      /* by the watch; it is heard at the request's own next step */
    bool reported;
    /* What the claims are about. */
    bool served;
    byte leaks;        /* tokens from a page that was not its own, up to limit + 1 */
    byte found;
    bool blocked;
    bool unsafe        /* counted as an unsafe release */
};
Request req[2];

byte phase;      /* steps, counted round one whole sweep */
bool stepping;   /* between a step's checks and its forward pass */
bool is_over;    /* both requests are gone, and every check has been heard */
bool strayed;    /* a write has landed for a request that was not counted as unsafely released */

/* The first request's pages are 0 and 1, and only it is aborted. */
#define OFFERED 2
bool watching;
byte look[OFFERED];  /* a page's digest at the last look, or 0 before its owner's first */
bool has_run_out;    /* the next pass's look is the last */

#define R req[r]
#define IS_GONE(r) (req[r].stage >= ENDED)
/* The scheduler is one thread. Only remote writes go on while it steps or allocates. */
#define IS_ALLOCATING(r) (req[r].stage == NEW && req[r].pages > 0)
#define IS_FREE (!stepping && !IS_ALLOCATING(0) && !IS_ALLOCATING(1))

#define HAS_TAIL(r) (!(aligned && r == 1) || req[r].stepped)
#define HOLDS_ALL(p, whose) (writer[p] == whose && !speck[p])
#define IS_OWN(r) (HOLDS_ALL(R.page[HEAD], r) && HOLDS_ALL(R.page[TAIL], r))

/* device/digest.py. A sample reads every token of a page, each in one buffer. It is never 0. */
#define SAMPLE(p) (1 + writer[p] + 4 * (speck[p] == ONE_TOKEN))
#define FIRST_TOKEN(sample) ((sample - 1) % 4)

/* ---- Claims ---- */

#define BOTH(P) (P(0) && P(1))
#define IS_CLEAN(r)    (req[r].leaks == 0)
#define IS_BOUNDED(r)  (req[r].leaks <= limit)
#define IS_SPARED(r)   ((req[r].found & ~UNSAFE_RELEASE) == 0)
#define IS_REPORTED(r) (IS_CLEAN(r) || !IS_SPARED(r))
#define IS_STOPPED(r)  (IS_CLEAN(r) || req[r].blocked)
#define IS_QUIET(r)    (req[r].found == 0 && !req[r].unsafe)

#define HOLDS ( \
    IF_CLAIMED(CLEAN, BOTH(IS_CLEAN)) && \
    IF_CLAIMED(BOUNDED, BOTH(IS_BOUNDED)) && \
    IF_CLAIMED(REPORTED, !is_over || BOTH(IS_REPORTED)) && \
    IF_CLAIMED(STOPPED, !is_over || BOTH(IS_STOPPED)) && \
    IF_CLAIMED(SPARED, BOTH(IS_SPARED)) && \
    IF_CLAIMED(QUIET, BOTH(IS_QUIET)) && \
    IF_CLAIMED(WARNED, !strayed) && \
    IF_CLAIMED(VACUOUS, !(req[0].served && req[1].served && req[1].page[HEAD] == 0)))

#define SHOW(r) printf(" %d %d %d %d %d %d", \
    req[r].stage, req[r].served, req[r].leaks, req[r].found, req[r].blocked, req[r].unsafe)
inline observe() { SHOW(0); SHOW(1); printf("\n") }

/* ---- Prefill ---- */

#define IS_ASKED(r) (R.stage != NEW && !R.sent && !R.acked)
#define IS_DRAINED(r) (!R.flying || overtakes)
#define MAY_REJECT(r) (stubs && IS_ASKED(r) && !R.stub)
#define SENT(r, part) (R.lost && part == HEAD -> STRANGER : r)
/* ledger/sending.py and handoff/sender.py, after the last read. A checksum cannot show this. */
#define STAMPED_FAULT(r) \
    (R.stub -> R.stub : (R.lost && (tracks || loses == RELEASED) -> FOREIGN_PAGE : 0))

proctype prefill(byte r) {
end:
    do
    /* For its length, or for a reason that the caller chose: detectors/handoff/rules.py. */
    :: EVENT(reject, r, 0, IS_FREE && MAY_REJECT(r), R.stub = UNWRITTEN_PAGES)
    :: EVENT(reject, r, 1, IS_FREE && MAY_REJECT(r), R.stub = MISPAIRED_REQUEST)
    :: EVENT(lose, r, 0, IS_FREE && loses && r == 1 && IS_ASKED(r) && !R.lost, R.lost = true)
    :: EVENT(send, r, 0, IS_FREE && IS_ASKED(r),
             R.sent = true;
             R.flying = BIT(HEAD) | BIT(ROW) | (R.stub || !HAS_TAIL(r) -> 0 : BIT(TAIL)))
    /* The message has no length, and so is the same for a stub. */
    :: EVENT(done, r, 0, IS_FREE && R.stage == RESERVED && R.sent && !R.said_done && IS_DRAINED(r),
             R.said_done = true)
    /* Until it hears of an abort, which may be never, it goes on as above. */
    :: EVENT(ack, r, 0, IS_FREE && R.stage == HELD && !R.acked && IS_DRAINED(r), R.acked = true)
    od
}

/* ---- The wire: one-sided writes, which land whoever has the page by then ---- */

#define HAS_SEALS (mode != OFF && checksum != OFF)
#define WINDOW_OF(o, p) \
    (req[o].stage < ADMITTED -> (writer[p] == o -> LANDED : HARMLESS) : \
    (p == req[o].page[TAIL] -> (HAS_TAIL(o) -> FILLING : HARMLESS) : \
    (!req[o].stepped -> QUEUED : (HAS_SEALS && !req[o].sealed -> SETTLING : DECODING))))
#define IS_WATCHED(p) (p < OFFERED && look[p])
#define PAGE_WINDOW(p) \
    (owner[p] == NOBODY -> HARMLESS : WINDOW_OF(owner[p], p) | WATCHED * IS_WATCHED(p))
#define ROW_WINDOW(w) (row_owner[w] != NOBODY && room[w] == row_owner[w] -> LANDED : HARMLESS)
#define MAY_LAND(part, window) \
    ((R.flying & BIT(part)) && (IS_GONE(r) -> windows & window : !(stalls && r == 0)))

inline landed(part) {
    R.flying = R.flying & ~BIT(part);
    strayed = strayed || (IS_GONE(r) && !R.unsafe)
}

inline write_page(part) {
    if
    :: extent && IS_GONE(r) -> speck[R.page[part]] = extent
    :: else -> writer[R.page[part]] = SENT(r, part); speck[R.page[part]] = 0
    fi;
    landed(part)
}

proctype wire(byte r) {
end:
    do
    :: EVENT(land, r, HEAD, MAY_LAND(HEAD, PAGE_WINDOW(R.page[HEAD])), write_page(HEAD))
    :: EVENT(land, r, TAIL, MAY_LAND(TAIL, PAGE_WINDOW(R.page[TAIL])), write_page(TAIL))
    :: EVENT(land, r, ROW, MAY_LAND(ROW, ROW_WINDOW(R.row)), room[R.row] = r; landed(ROW))
    od
}

/* ---- Decode: from the reservation to the batch ---- */

/* Pages that were never used are alike, so they are given out in order. So are rows. */
#define MAY_HAVE(p) (!stepping && R.stage == NEW && R.pages < 2 && owner[p] == NOBODY && \
    (r == 0 -> p == R.pages : req[0].stage != NEW && (p < 3 || owner[2] == r)))
#define MAY_RESERVE(w) (R.stage == NEW && R.pages == 2 && row_owner[w] == NOBODY && w <= r)

inline take_page(p) { owner[p] = r; R.page[R.pages] = p; R.pages++ }
inline take_row(w) { row_owner[w] = r; R.row = w; R.stage = RESERVED }
inline free_row() { row_owner[R.row] = NOBODY; room[R.row] = NOBODY; R.grace = 0 }

/* Nothing is cleared but what the ledger knows. */
inline free_pages(how) {
    owner[R.page[HEAD]] = NOBODY; owner[R.page[TAIL]] = NOBODY;
    R.sealed = false; R.seal = 0; R.unsettled = false; R.stage = how;
    look[0] = 0; look[1] = 0
}

/* detectors/handoff/verification.py. The row and the bytes are read again and again. */
#define IS_HASHED (checksum != OFF && stamps == DIGEST)
#define UNLESS_PATIENT(finding) (R.grace == OVER -> finding : NOT_YET)
#define IS_AS_SENT(part) (checksum == FULL -> \
    HOLDS_ALL(R.page[part], SENT(r, part)) : SAMPLE(R.page[part]) == 1 + SENT(r, part))
#define BYTES_VERDICT \
    (!IS_HASHED || (IS_AS_SENT(HEAD) && (!HAS_TAIL(r) || IS_AS_SENT(TAIL))) -> PASS : \
    UNLESS_PATIENT(CHECKSUM_MISMATCH))
#define VERDICT \
    (mode == OFF -> PASS : \
    (room[R.row] != r -> UNLESS_PATIENT(REQUEST_MISMATCH) : \
    (stamps != NOTHING && STAMPED_FAULT(r) -> STAMPED_FAULT(r) : BYTES_VERDICT)))
/* SGLang itself waits for a row that is not zero. A poll that would change nothing is left out. */
#define MAY_POLL (R.stage == RESERVED && R.said_done && room[R.row] != NOBODY && \
    (VERDICT != NOT_YET || !R.grace))

/* ledger/unacknowledged.py. A prompt's first look comes as its checksum passes. */
#define IS_VERIFIED(p) (watching && owner[p] == r && (p == R.page[HEAD] || HAS_TAIL(r)))
inline first_look(p) { look[p] = (IS_VERIFIED(p) && !R.unsettled -> SAMPLE(p) : 0) }

/* The second request's pages are watched too, but no third comes to take them. */
inline watch_if(is_open) { watching = watching || (r == 0 && is_open && watches && HAS_SEALS) }

/* decode_hooks.py, and then SGLang's commit, which compares the room and nothing else. */
inline vote() {
    verdict = VERDICT;
    if
    :: verdict == NOT_YET -> R.grace = TICKING
    :: else ->
        R.found = R.found | verdict;
        R.blocked = verdict && mode == ENFORCE;
        R.reported = verdict == UNWRITTEN_PAGES;
        if
        :: R.blocked || room[R.row] != r -> watch_if(R.blocked); free_pages(FAILED)
        :: else ->
            R.stage = ADMITTED; R.unsettled = mode != OFF && (verdict || !IS_HASHED);
            R.sealed = HAS_SEALS && !R.unsettled; R.seal = (R.sealed -> SAMPLE(R.page[HEAD]) : 0);
            first_look(0); first_look(1)
        fi;
        free_row()
    fi;
    verdict = 0
}

/* decode_hooks.py. It trusts an acknowledgement, unless the gate was waiting for the bytes. */
inline give_up() {
    R.unsafe = mode != OFF && !R.acked && !R.grace;
    R.found = (R.unsafe && aborts != AT_ONCE -> UNSAFE_RELEASE : 0);
    watch_if((R.unsafe || R.grace));
    free_pages(FAILED); free_row()
}

proctype decode(byte r) {
    byte verdict;
end:
    do
    :: EVENT(give, r, 0, MAY_HAVE(0), take_page(0))
    :: EVENT(give, r, 1, MAY_HAVE(1), take_page(1))
    :: EVENT(give, r, 2, MAY_HAVE(2), take_page(2))
    :: EVENT(give, r, 3, MAY_HAVE(3), take_page(3))
    :: EVENT(reserve, r, 0, MAY_RESERVE(0), take_row(0))
    :: EVENT(reserve, r, 1, MAY_RESERVE(1), take_row(1))
    :: EVENT(poll, r, 0, IS_FREE && MAY_POLL, vote())
    /* The client leaves, or decode's wait times out. No third comes for the second to harm. */
    :: EVENT(abort, r, 0, IS_FREE && aborts && r == 0 && R.stage == RESERVED,
             R.stage = HELD; R.said_done = false)
    :: EVENT(release, r, 0, IS_FREE && R.stage == HELD && (aborts == AT_ONCE || R.acked), give_up())
    :: EVENT(time_out, r, 0, IS_FREE && R.stage == HELD && aborts == OR_TIMEOUT && !R.acked,
             give_up())
    :: EVENT(join, r, 0, IS_FREE && R.stage == ADMITTED, R.stage = RUNNING)
    od
}

/* ---- Decode: time, and steps. Other traffic keeps the steps coming. ---- */

#define IS_WAITING(r) (req[r].grace == TICKING || req[r].unsettled)
#define IS_ON_TIME(r) (!(IS_WAITING(r) && req[r].flying) || overtakes == BEYOND_GRACE)

inline pass_two_seconds() {
    for (r : 0 .. 1) { R.grace = (R.grace -> OVER : 0); R.unsettled = false };
    r = 0
}

#define HAS_LANDED (req[0].sent && !(req[0].flying & ~BIT(ROW)))
#define MAY_EXPIRE (watching && !has_run_out && (expires == WHENEVER || HAS_LANDED))

#define IS_NEWCOMER(r) (req[r].stage == RUNNING && !req[r].stepped)
#define IS_SWEEPING (phase % every == 0)
#define IS_SWEPT(p) (IS_SWEEPING && p / (PAGES / ROUNDS) == (phase / every + ROUNDS - 1) % ROUNDS)
#define HAS_CHANGED(r) (R.sealed && R.seal != SAMPLE(R.page[HEAD]))

/* ledger/seals.py. A seal that was put off is of whatever the page holds. The tail gets none.
 * The pass then stores its token's KV. It reads at `result`, and so a write can come between. */
inline check_seals() {
    phase = (phase + 1) % (every * ROUNDS);
    sealing = HAS_SEALS && (IS_SWEEPING || IS_NEWCOMER(0) || IS_NEWCOMER(1));
    for (r : 0 .. 1) {
        if
        :: R.stage == RUNNING ->
            R.suspect = HAS_CHANGED(r) && (!R.stepped || IS_SWEPT(R.page[HEAD]));
            if
            :: !HAS_TAIL(r) -> writer[R.page[TAIL]] = r; speck[R.page[TAIL]] = 0
            :: else
            fi;
            R.stepped = true;
            if
            :: sealing && !R.sealed && !R.unsettled ->
                R.sealed = true; R.seal = SAMPLE(R.page[HEAD])
            :: else
            fi
        :: else
        fi
    };
    r = 0; sealing = false; stepping = true
}

#define RUNS(r) (req[r].stage == RUNNING)

/* ledger/unacknowledged.py, after the pass. Of a page that the pass wrote to, only the first token
 * is compared. A page that was not verified gets its first look here, once its owner decodes and
 * its bytes have settled, and that look is of whatever it holds. */
#define DIFFERS(p) (RUNS(1) && p == req[1].page[TAIL] -> \
    FIRST_TOKEN(look[p]) != writer[p] : look[p] != SAMPLE(p))
inline look_at(p) {
    if
    :: watching && owner[p] == 1 && (look[p] || (RUNS(1) && !req[1].unsettled)) ->
        req[1].accused = req[1].accused || (look[p] && DIFFERS(p));
        look[p] = SAMPLE(p)
    :: else
    fi
}

/* ledger/ledger.py */
inline hear_checks() {
    for (r : 0 .. 1) {
        if
        :: (R.suspect || (R.accused && RUNS(r))) && !R.reported ->
            R.reported = true; R.found = R.found | LATE_WRITE;
            R.blocked = mode == ENFORCE && R.stage == RUNNING
        :: else
        fi;
        R.suspect = false; R.accused = R.accused && !RUNS(r)
    };
    r = 0
}

/* The verdict comes before the token. A request's last check comes after it. */
inline emit(ending) {
    look_at(0); look_at(1);
    if
    :: has_run_out -> watching = false; has_run_out = false; look[0] = 0; look[1] = 0
    :: else
    fi;
    hear_checks();
    for (r : 0 .. 1) {
        if
        :: R.stage == RUNNING && R.blocked -> free_pages(FAILED)
        :: R.stage == RUNNING && !R.blocked ->
            R.served = true;
            R.leaks = R.leaks + (!IS_OWN(r) && R.leaks <= limit);
            if
            :: ending & BIT(r) -> R.suspect = HAS_CHANGED(r) && !R.reported; free_pages(ENDED)
            :: else
            fi
        :: else
        fi
    };
    r = 0; stepping = false
}

/* Steps at other times would only move the phase, which those before a `join` can do as well. */
#define NEEDS_STEPS(r) (req[r].stage == ADMITTED || RUNS(r) || req[r].suspect)

proctype scheduler() {
    byte r; bool sealing;
end:
    do
    :: EVENT(wait, 0, 0, IS_FREE && (IS_WAITING(0) || IS_WAITING(1)) && BOTH(IS_ON_TIME),
             pass_two_seconds())
    :: EVENT(expire, 0, 0, IS_FREE && MAY_EXPIRE && BOTH(IS_ON_TIME),
             has_run_out = true; pass_two_seconds())
    :: EVENT(launch, 0, 0, IS_FREE && (NEEDS_STEPS(0) || NEEDS_STEPS(1)), check_seals())
    /* Any token may be a request's last. */
    :: EVENT(result, 0, 0, stepping, emit(0))
    :: EVENT(result, 1, 0, stepping && RUNS(0), emit(1))
    :: EVENT(result, 2, 0, stepping && RUNS(1), emit(2))
    :: EVENT(idle, 0, 0, !stepping && BOTH(IS_GONE) && !is_over, hear_checks(); is_over = true)
    od
}

init {
    atomic {
        SETTING(stubs, STUBS); SETTING(aborts, ABORTS); SETTING(overtakes, OVERTAKES);
        SETTING(extent, EXTENT); SETTING(windows, WINDOWS); SETTING(stalls, STALLS);
        SETTING(loses, LOSES); SETTING(expires, EXPIRES); SETTING(aligned, ALIGNED);
        SETTING(watches, WATCHES); SETTING(tracks, TRACKS);
        SETTING(mode, MODE); SETTING(checksum, CHECKSUM); SETTING(stamps, STAMPS);
        SETTING(every, EVERY); SETTING(claims, CLAIMS); SETTING(limit, LIMIT);
        FOLLOW_SCRIPT;
        run prefill(0); run wire(0); run decode(0);
        run prefill(1); run wire(1); run decode(1);
        run scheduler()
    }
}
