/* One model's latch on two or three agents that share it through etcd. Links are cut, an agent
 * restarts, and etcd loses its data. The code is in agent/: state.py, switch.py, enable.py and
 * fleet/.
 *
 * The property: a node that has ever known of a hit is latched, until a person who knew of that
 * hit has enabled the model.
 *
 * A compare-and-swap that fails takes what etcd holds and tries again. That is the same as `watch`
 * followed by a first try, so the whole loop is one event here.
 */

mtype = { hit, begin, commit, publish, watch, cut, connect, restart, backup, restore };

#include "events.pml"

/* ---- Settings ---- */

byte nodes;     /* two or three */
/* How many of each may happen. Cut links and refused enables have no limit. */
byte hits; byte enables; byte restarts; byte restores;

byte flaw;      /* each but the first takes away one thing that the code does */
#define NONE              0
#define ADOPTS            1  /* a node takes etcd's copy for its own, and does not merge */
#define CLEARS_ALL        2  /* an enable clears what is there when it commits */
#define IGNORES_REPEATS   3  /* a hit on a disabled model makes no new trip */
#define KEEPS_ORIGIN      4  /* a restarted agent counts from 1 under its old origin */
#define FORGETS           5  /* the state is not on disk */
#define PUBLISHES_ONCE    6  /* nothing is written back to an etcd that has lost it */
#define LEAVES_NO_MARKS   7  /* an enable only deletes the trips */
#define OVERWRITES        8  /* a node publishes without comparing the revision */

byte claims;
#define LATCHED 1  /* the property */
#define AGREED  2  /* at rest all nodes are latched if a hit is not excused, and none if each is */
#define GROWING 4  /* each write only adds to etcd; there are finitely many copies, so rest comes */
#define VACUOUS 8  /* it never comes to rest disabled, once all that may happen has happened */

/* ---- State ---- */

/* An origin is one run of one agent, and has three bits in `trips` and in `marks`. Serial n sets
 * the lowest n of them, so that keeping the higher serial is a bitwise or. */
#define UP_TO(origin, serial) ((BIT(serial) - 1) << 3 * (origin))

typedef Copy {
    short trips;
    short marks;
    byte enable;   /* the latest enable: four times its serial, plus its place in time */
    byte news      /* the hits that this copy has word of; only the claims read it */
};

typedef Node {
    Copy own;
    Copy mirror;   /* what it last had from etcd */
    bool connected;
    bool is_stale; /* etcd has been written since */
    bool is_dirty; /* only for PUBLISHES_ONCE */
    byte origin;
    byte serial;
    bool is_enabling;
    Copy seen;     /* its state when the enable began */
    byte knew      /* every hit that it ever had word of; only the claims read it */
};

Node node[3];
Copy etcd;
Copy saved;      /* etcd's backup */
Copy nothing;

byte hit_count;
byte commit_count;
byte excused;    /* the hits that a person knew of, whose enable went through */
bool in_vain;    /* a write to etcd added nothing, or took something away */

#define N node[n]
#define LIVE(c) (c.trips & ~c.marks)
#define COVERS(c, d) (!(d.trips & ~c.trips) && !(d.marks & ~c.marks) && d.enable <= c.enable)

inline assign(c, d) { c.trips = d.trips; c.marks = d.marks; c.enable = d.enable; c.news = d.news }

inline merge(c, d) {
    c.trips = c.trips | d.trips; c.marks = c.marks | d.marks;
    c.enable = (d.enable > c.enable -> d.enable : c.enable); c.news = c.news | d.news
}

/* ---- Claims ---- */

#define ALL(P) (P(0) && P(1) && (nodes < 3 || P(2)))
#define HAS_NEWS(n) \
    (flaw == PUBLISHES_ONCE -> node[n].is_dirty : !COVERS(node[n].mirror, node[n].own))

#define IS_SAFE(n) (!(node[n].knew & ~excused) || LIVE(node[n].own))
#define IS_AT_REST(n) (node[n].connected && !node[n].is_stale && !HAS_NEWS(n))
#define IS_RIGHT(n) (LIVE(node[n].own) == LIVE(etcd) && \
    (LIVE(etcd) != 0) == ((BIT(hit_count) - 1 & ~excused) != 0))

#define HOLDS ( \
    IF_CLAIMED(LATCHED, ALL(IS_SAFE)) && \
    IF_CLAIMED(AGREED, !ALL(IS_AT_REST) || ALL(IS_RIGHT)) && \
    IF_CLAIMED(GROWING, !in_vain) && \
    IF_CLAIMED(VACUOUS, !(ALL(IS_AT_REST) && !hits && !enables && !restarts && !restores && \
                          LIVE(etcd))))

#define SHOW(c) printf(" %d %d", LIVE(c), c.marks)
inline observe() {
    SHOW(node[0].own); SHOW(node[1].own); SHOW(node[2].own); SHOW(etcd); printf("\n")
}

/* ---- An agent ---- */

/* Switch.disable */
inline trip() {
    if
    :: flaw == IGNORES_REPEATS && LIVE(N.own)
    :: else -> N.serial++; N.own.trips = N.own.trips | UP_TO(N.origin, N.serial)
    fi;
    N.own.news = N.own.news | BIT(hit_count); N.knew = N.knew | N.own.news;
    N.is_dirty = flaw == PUBLISHES_ONCE; hit_count++; hits--
}

/* Mirror._take, and Switch.merge */
inline take() {
    assign(N.mirror, etcd); N.is_stale = false;
    if
    :: flaw == ADOPTS -> assign(N.own, etcd)
    :: else -> merge(N.own, etcd)
    fi;
    N.knew = N.knew | N.own.news
}

inline write() {
    in_vain = in_vain || COVERS(etcd, N.own) || !COVERS(N.own, etcd);
    assign(etcd, N.own); assign(N.mirror, etcd);
    node[0].is_stale = node[0].connected; node[1].is_stale = node[1].connected;
    node[2].is_stale = node[2].connected; N.is_stale = false
}

/* SharedFleet.publish */
inline write_back() {
    if
    :: flaw == OVERWRITES
    :: else -> merge(N.own, etcd)
    fi;
    N.knew = N.knew | N.own.news; N.is_dirty = false;
    if
    :: COVERS(etcd, N.own) -> take()
    :: else -> write()
    fi
}

inline end_enable() { N.is_enabling = false; assign(N.seen, nothing) }
#define IS_OVERTAKEN (flaw != CLEARS_ALL && (LIVE(N.own) & ~N.seen.trips))

inline ask(other) {
    if
    :: node[other].connected -> merge(N.own, node[other].own)
    :: else
    fi
}

/* Comeback._enable, up to its checks. The other nodes answer its question, or are too slow. */
inline begin_enable(answered) {
    assign(N.seen, N.own); N.is_enabling = true;
    if
    :: answered -> ask(0); ask(1); ask(2); N.knew = N.knew | N.own.news
    :: else
    fi;
    if
    :: IS_OVERTAKEN -> end_enable()
    :: else
    fi
}

/* The rest of it. One that is refused on what the node already knows does not ask etcd. */
inline commit_enable() {
    if
    :: N.connected && !IS_OVERTAKEN ->
        merge(N.own, etcd); N.knew = N.knew | N.own.news;
        if
        :: IS_OVERTAKEN -> take()
        :: else ->
            if
            :: flaw == LEAVES_NO_MARKS -> N.own.trips = N.own.trips & ~N.seen.trips
            :: flaw == CLEARS_ALL -> N.own.marks = N.own.trips
            :: else -> N.own.marks = N.own.marks | N.seen.trips
            fi;
            enables--; commit_count++; N.own.enable = (N.own.enable / 4 + 1) * 4 + commit_count;
            excused = excused | N.seen.news;
            write()
        fi
    :: else
    fi;
    end_enable()
}

inline disconnect(i) {
    node[i].connected = false; node[i].is_stale = false; assign(node[i].mirror, nothing)
}

/* Switch._recover. Only one restart happens, so the new run's origin is always the fourth. */
inline start_again() {
    restarts--; disconnect(n); end_enable(); N.serial = 0;
    N.origin = (flaw == KEEPS_ORIGIN -> N.origin : 3);
    if
    :: flaw == FORGETS -> assign(N.own, nothing)
    :: else
    fi
}

/* Nodes that nothing has happened to are alike, so the first hit may as well be on the first. */
#define MAY_HIT (hits && (hit_count || n == 0))
#define ENABLING (node[0].is_enabling + node[1].is_enabling + node[2].is_enabling)
#define MAY_BEGIN (enables > ENABLING && N.connected && !N.is_enabling && LIVE(N.own))

proctype agent(byte n) {
end:
    do
    :: EVENT(hit, n, 0, MAY_HIT, trip())
    :: EVENT(publish, n, 0, N.connected && HAS_NEWS(n), write_back())
    :: EVENT(watch, n, 0, N.is_stale, take())
    :: EVENT(begin, n, 0, MAY_BEGIN, begin_enable(false))
    :: EVENT(begin, n, 1, MAY_BEGIN, begin_enable(true))
    :: EVENT(commit, n, 0, N.is_enabling, commit_enable())
    :: EVENT(cut, n, 0, N.connected, disconnect(n))
    :: EVENT(connect, n, 0, !N.connected, N.connected = true; take())
    :: EVENT(restart, n, 0, restarts && hit_count, start_again())
    od
}

/* ---- etcd. Restored with no backup made, it is empty. Every watch then ends. ---- */

proctype operator() {
end:
    do
    :: EVENT(backup, 0, 0, restores && !COVERS(saved, etcd), assign(saved, etcd))
    :: EVENT(restore, 0, 0, restores && !COVERS(saved, etcd),
             restores--; assign(etcd, saved); assign(saved, nothing);
             disconnect(0); disconnect(1); disconnect(2))
    od
}

init {
    atomic {
        SETTING(nodes, NODES); SETTING(hits, HITS); SETTING(enables, ENABLES);
        SETTING(restarts, RESTARTS); SETTING(restores, RESTORES);
        SETTING(flaw, FLAW); SETTING(claims, CLAIMS);
        FOLLOW_SCRIPT;
        node[1].origin = 1; node[2].origin = 2;
        run agent(0); run agent(1);
        if :: nodes == 3 -> run agent(2) :: else fi;
        run operator()
    }
}
