"""Every number that shapes a decision and is not the policy's to set, with its reason.

Times are in seconds. A "lookahead" is the use that one GPU is charged ahead: see LOOKAHEAD.
"""

MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# Order and fair share.
LOOKAHEAD = 0.01  # Running GPUs are charged this part of a half-life ahead, so a start counts.
LENGTH_PENALTY = 10  # A job queues as if later by this many times its length: short ones first.
LONGEST_PENALTY = 14 * DAY  # Bounds that, so that a long job cannot starve.
CATCH_UP = 12 * HOUR  # In which a team of large jobs should make up what it is behind.
LEAST_OWED = 0.5  # Of a job, before its team gathers room: less, and nodes would drain too often.
HEAD_START = 3  # Lookaheads of a team's largest waiting job, so a near tie scatters no room.
DEADLINE_MARGIN = 4 * HOUR  # A job queues as if it came this long before its deadline's last start.
FREE_HIGH = 4  # Lookaheads of a whole class: `high` use so small that it goes unquestioned.
HIGH_AHEAD = 25  # Lookaheads charged for `high` work, which no lower priority can take back.
NEAR_SHARE = 0.75  # From this part of its share, a team's `high` counts as `normal` against others.
PAST_SHARE = 1.05  # And from this part as `low`, so that marking all work `high` does not pay.

# Run times and start estimates.
UNKNOWN_RUN = HOUR  # The guess for a job of which nothing is known.
RUNS_KEPT = 64  # For each kind of job. Recent ones say most, since people submit in sweeps.
ENOUGH_RUNS = 4  # A quantile of fewer says nothing.
MOST_JOB_KINDS = 20_000  # Bounds the memory that run times take.
ESTIMATE_QUANTILES = (0.5, 0.02, 0.97)  # Guess and range. Wide, since errors come in runs.
UNTAUGHT_FACTORS = (1.0, 0.0, 8.0)  # In their place, until ENOUGH_ERRORS are known.
ENOUGH_ERRORS = 50  # With fewer, the outer quantiles would be single cases.
ERRORS_KEPT = 1024  # For each kind of job, so that old conditions are forgotten.
ERROR_SMOOTHING = 10 * MINUTE  # Added to guess and outcome, so that tiny waits give no huge ratio.
GUESS_STEP = 8  # Guesses that differ by this factor are calibrated apart, once there are enough.
MISSES_ALLOWED = 0.05  # The share of starts on each side of a range, beyond which ranges widen.
WIDENING_STEP = 0.005  # For each miss. It is small, since a sweep's jobs all miss together.
MOST_WIDENING = 2.5  # As a logarithm: twelve times. A wider range would say nothing.
LONG_WAIT = HOUR  # Jobs that have waited this long err differently, and are calibrated apart.
START_SLACK = MINUTE  # What a claimant's start may lag its victims' stop.

# Searches for room, which are too dear to run in every cycle.
SEARCHES = (2 * MINUTE, HOUR)  # The least and the most time between a bucket's searches.
URGENT_SEARCHES = (30, 5 * MINUTE)  # The same for a claimant that insists.
SEARCH_THINNING = 4  # In between, its wait so far divided by this: old failures tend to last.
NODES_COMPARED = 12  # Beyond those needed.
MOST_NODES = 300  # Then a search takes what it has. One that insists goes on until it has any.
VICTIM_NODES = 24  # In its place for stops, where a wider choice finds a nearer checkpoint.
VICTIM_JOBS = 64  # Looked at together, where it is their quota that is needed and not their nodes.
CAPPED_NODE = 4  # What a node counts for if its cap needs victims elsewhere: a dear search.
DOMAINS_COMPARED = 3  # Each takes a whole search, and the most promising come first.
DOMAINS_RANKED = 64  # At a time, to find those. Some of so many are as good as the best.
DOMAINS_OPENED = 12  # The fullest blocks, say, whose racks are compared when free room is chosen.
QUOTA_SAMPLE = 200  # Running jobs that say well enough when a large pool will free quota.
LOOK_AGAIN = MINUTE  # For the few waits whose end no event announces.

# Long queues. Effort is counted in the nodes that searches look at.
DECISION_EFFORT = 500  # Some milliseconds, after which the driver gets a word in.
TURN_EFFORT = 3  # What a bucket's turn counts for, beside its searches.
MANY_BUCKETS = 64  # With more, the queue is crowded, and is not sorted anew for each event.
ORDER_LASTS = MINUTE  # For so long instead. A running team's score changes by less than 1% in it.

# Backfill and reservations.
BACKFILL_QUANTILE = 0.9  # Of similar jobs' run times, which must fit: a late one delays a gang.
DUE_QUANTILE = 0.8  # The most for a blocker. Below that one, or backfill could go on for ever.
RESERVED_SHARE = 0.2  # Of a class. Reserved nodes idle as they drain. One gang always may reserve.
LONGEST_DRAIN = DAY  # A job larger than that share reserves only if its room should clear in this,
DRAIN_EARNED = 0.15  # and this part of its wait, so that it cannot starve.
MOST_RESERVATIONS = 16  # In a class, since each start checks them all.
FAR_BEHIND = 3  # Lookaheads of a whole class: the gap in use at which small jobs may pass them.
RETHINK = HOUR  # A reservation is chosen anew this often, since guesses at run times age.
RECALL_TIME = HOUR  # What a job that could be stopped counts as still having to run.
OWN_NODE_PENALTY = 7 * DAY  # Keeps a team below its share from reserving what it inherits anyway.
OUTBID_AFTER = 10 * MINUTE  # Then a small job reserves too, as parts of GPUs keep taking its room.

# Rights and urgency. An urgency is what a second's wait costs for each GPU, in GPU-seconds of
# lost work, and the part of `preemption.patience` for which it will wait for a checkpoint.
AT_ONCE_URGENCY = (1000, 0)  # Critical, recovering and serving work: outweighs any loss.
HIGH_URGENCY = (4, 0.1)  # Someone is waiting for it, so only a near checkpoint is waited for.
ENTITLED_URGENCY = (0.1, 0.5)  # A guarantee is a right to room, not to room at once.
ORDINARY_URGENCY = (0.1, 1)  # A wait wastes nothing, so it counts for less than lost work.
GANG_URGENCY = 8.0  # Multiplies it for a job of several pods, whose chances are rare.
SHARE_MARGIN = 1.25  # How much more a team must have had, so that two never evict each other.
GATHER_MARGIN = 3.0  # A gang stops no smaller job if its team has had this many times as much.
SETBACKS = 10  # A job that made way for equals this often, and saved nothing, is left to get on.
OVERTAKES = 3  # In one wait. Its room may be out of reach, and others must not lose claims for it.
SETTLING = 1.0  # After a claim is dropped, so that its notices and the next are not of one moment.
LEAST_BESIDE_A_GPU = 0.5  # Of its even share of a node's CPU and memory, or it counts as stranded.

# Checkpoints.
REPORT_MARGIN = 0.1  # The part of its interval for which a late checkpoint report is waited for.
DRIFT_MARGIN = 0.02  # Saving takes time, so each interval of a silent job may be this much longer.
DRIFT_OUTLIERS = 0.05  # The reported intervals at each end that say nothing of silent jobs.

# The price of a victim, in GPU-seconds of lost work.
PERSON = 3  # A job's wait matters for its own sake, as much as that of this many GPUs.
VICTIM_PERSON = 40  # And a stopped one's as that of this many: one large victim beats many small.
REQUEUE_WAIT = (20 * MINUTE, 40 * MINUTE, 2 * HOUR, 4 * HOUR)  # After a stop, by priority.
REGATHER_WAIT = 2 * HOUR  # More for a job on several nodes, which has to gather them anew.
LONG_RUN = 3 * HOUR  # A wait matters half to a job that has this long to run.
SUNK = HOUR  # Work lost beyond this, over all its stops, counts ever more, so that it can finish.
FRAGILE = 4.0  # Multiplies the loss of a job with no checkpoints, which may lose it all again.
SHELTERED = 4.0  # Multiplies the price of work that is not interruptible, or cannot restart.
IDLE_WEIGHT = 0.5  # Of an idle GPU-second: less than lost work, as the victim can run elsewhere.
MOVE_PREFERENCE = 2.0  # Moves leave nobody waiting, so they beat stops up to this much cheaper.
WAIT_CREDIT = 4 * HOUR  # A claimant pays at once what a wait this long would cost it.
RUINOUS = 4 * HOUR  # Lost work for each of a claimant's GPUs that is worth a wait for another way.
HOPEFUL_QUANTILE = 0.1  # Of run times, for that wait. Of many jobs that may end, one is enough.
BETTER_WAY = 0.5  # The most of that loss which the other way may cost.

# Starts that fail, admission, idleness and the site.
FIRST_BACKOFF = 5.0  # After a false start, since most causes are brief. It doubles each time.
LONGEST_BACKOFF = 15 * MINUTE  # So that a job notices when the cause is mended.
JUST_SUBMITTED = 30.0  # An older job is being restored, and is not refused for the queue's size.
LONGEST_GAP = 3  # In readings of activity. After a longer silence, nothing is known of idleness.
SETTLING_IN = 2 * MINUTE  # Between a start and the first work, in plans around maintenance.
BOOKINGS_REPLANNED = 15 * MINUTE  # How often the nodes of a booking that is far off may change.
MOST_OFFERS_TRIED = 50  # Of the times that might suit a booking which was refused.
CAP_RECHECK = HOUR  # The wall clock jumps twice a year, so no power cap's edge is trusted longer.
HEAT_LASTS = 15 * MINUTE  # With no further reading, so that a dead sensor costs no node.
COOLING = 5.0  # Degrees below the limit that a hot node must reach, so that it does not flap.

# Faulty hardware.
FAULT_LAG = 5 * MINUTE  # How late news of a fault may come, after the pod that it broke.
EXCUSES = 5  # A job that meets more faults than this probably causes them.
FRESH_RECORD = 0.15  # The first part of probation, in which a node is much likelier to fault again.
ENDS_KEPT = 200  # Recent jobs, whose failures say how often jobs fail on any node.
BY_CHANCE = 0.001  # A run of failures that is likelier than this is not held against its node.

# Packing parts of GPUs.
LEAST_SHARING = 0.02  # While fewer of the recent jobs take a part, plain placement does as well.
RECENT_JOBS = 1000  # How many jobs count as recent for that.
REPRICE = 1000  # The most submissions between two pricings, each of which reads every node.
MOST_GROUPS = 50_000  # Of nodes with the same free room. Bounds memory between pricings.
KINDS_PRICED = 200  # The kinds of pod with the most demand. Rarer ones would only cost time.
MIX_HALF_LIFE = 10_000  # In submissions, so that prices follow a changing mix.
STRANDED = 0.3  # The part of its value that a GPU loses with no CPUs or memory to go with it.
NEEDS_SPREAD = 0.5  # How far the needs of one GPU's pods stray from the mean, as a part of it.

# Renting, and keeping machines ready.
PLAN_QUANTILE = 0.9  # Of similar jobs' run times, which is paid for if there is no time limit.
FURTHER = 1.25  # After its money ran out, a job is planned to need this many times that work.
STRETCH = HOUR  # How often rentals are charged, and how far ahead optional ones are paid.
NEGLIGIBLE_LOSS = 0.05  # The part of its interval after a checkpoint in which a job still moves.
RESERVE_FOR = HOUR  # A job keeps slack for one changeover to spot in each such stretch of work.
ASSUMED_LIFE = 4 * HOUR  # Always counts as one spot rental's, so no market is written off.
LIFE_FADING = 0.98  # Of earlier lives at each loss. The tail is long, so a short mean is too low.
FORECAST_DAYS = 7  # Demand has a weekly rhythm.
RECENT_SLOTS = 12  # The latest start-up times that count as evidence of a burst.
SHORTEST_SLOT = MINUTE  # Bounds a forecast's memory.
IDLE_COUNTS = 5  # In each wake time, so that a node sleeps little later than it may.
