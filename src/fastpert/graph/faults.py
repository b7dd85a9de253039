"""Everything that the graph layer can do to a span, and how the report words it."""

# A span is left out for one reason.
KEPT = 0
NO_TRACE, COPY, BAD_TIME, EXTRA_ROOT, OUTSIDE, PARTIAL, BAD_ROOT, NO_MATCH = range(1, 9)
LOW_COVERAGE, RARE_API = 9, 10
LEFT_OUT = {
    NO_TRACE: "span without a trace id",
    COPY: "exact copy of another span",
    BAD_TIME: "inner span with a missing, negative or wrapped time",
    EXTRA_ROOT: "span of a second root",
    OUTSIDE: "span outside the one named by root=",
    PARTIAL: "partial trace, whose root is missing",
    BAD_ROOT: "trace whose root has a missing, negative or wrapped time",
    NO_MATCH: "trace without the span named by root=",
    LOW_COVERAGE: "trace with metrics for fewer services than min_coverage",
    RARE_API: "trace of an API with fewer traces than min_traces",
}

# It can be repaired in several ways at once.
REUSED_ID, ORPHAN, CYCLE, SHIFTED, CLIPPED, OUTLIVED, NAMELESS, ADOPTED = (1 << i for i in range(8))
SHARED_ID, MESSAGE, WRAPPER, ODD_KIND, ROUNDED = (1 << i for i in range(8, 13))
REPAIRED = {
    REUSED_ID: "id reused by a different span; both kept",
    ORPHAN: "missing parent; attached to the root",
    CYCLE: "cycle of parents; cut and attached to the root",
    SHIFTED: "clock skew; shifted into its caller",
    CLIPPED: "overruns its parent; clipped",
    OUTLIVED: "outlives its parent; taken as not awaited",
    NAMELESS: "no service name; given its parent's",
    ADOPTED: "top span of a partial trace; taken as the root",
    SHARED_ID: "server that shares its client's id; placed under it",
    MESSAGE: "consumer or follows-from span; not awaited",
    WRAPPER: "wrapper that only times the call beside it; not awaited",
    ODD_KIND: "unknown span kind; taken as not stated",
    ROUNDED: "start rounded down into the call before it; moved to that one's end",
}

# Strict mode accepts what tracers do by design, and what the user asked for.
LEFT_OUT_BY_CHOICE = (OUTSIDE, NO_MATCH, LOW_COVERAGE, RARE_API)
REPAIRED_BY_DESIGN = (SHARED_ID, MESSAGE, WRAPPER, ADOPTED, ROUNDED)
