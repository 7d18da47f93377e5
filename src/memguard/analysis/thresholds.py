"""Every tuned number behind a verdict or its timing, each with its reason."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.units import KIB, MIB

# Trends
SUSPICION = 2  # rises. One is any late allocation
LONGEST_PERIOD = 10  # epochs between the strikes of a leak. More would outlast the series
PERIODS_TO_TRUST = 3  # two rises of such lows happen by chance
UNEVENNESS = 5  # how far from the typical rise a steady one may lie
RECENT = 10  # rises that give the rate, so that it follows a change
STANDS_OUT = 2  # a rise must be this many times what the series has shown that it can take back
COUNT = 0.1  # the floor for a count: any rise at all

# Sharing growth out
SIZING_ERROR = 0.3  # of what walks sized: a remainder this small is no leak of its own
ESTIMATE_ERROR = 0.6  # of the counters' figure for small objects, which takes all for one size
VISIBLE_IN_LIBRARY = 4 * KIB  # libraries are full of tiny registries that grow
_SHARE_THAT_EXPLAINS = 1 / 3  # samples, partial scans and estimates can each be off by this much

# Verdicts
KEEPS_PACE = 0.75  # of the last pass's rate. A cache under any sampler with replacement gets 0.6
PACE_SPREAD = 3  # how far a stretch may stray from that rate. A sawtooth is far steeper
STILL_DYING = 0.95  # of the gain before. Above it, gains have levelled off
VALIDATIONS_TO_CONFIRM = 3  # the first may fill a cache, and the second may be chance
WINDOWS_TO_SETTLE = 3  # for what was confirmed, since settling and warning again is noisy
SLACK_THREAT = 20  # times ``patience``: the windows within which a limit makes slack a danger
_SHORT_ROOM = 4  # room is short if it is under this many times the memory in question
CAP_SLACK = 1.1  # a cap is checked after the store, or every so often
COPIES_PER_WINDOW = 3  # more weight-shaped entries than this are gradients, not checkpoints
SPIKE_SHARPNESS = 3  # times a usual batch's rise
GRAPH_STEPS_KEPT = 3  # fewer are the last step's, held a little long
LIGHT_OBJECT = KIB  # the collector counts objects, so it soon comes for garbage this small
COUNTED_PER_DEAD_OBJECT = 112  # bytes: to the counters, itself and one string or number of its own

# Fixes
ROUNDS_TO_PROVE = 2  # after the first, which only clears the backlog
WINDOWS_TO_LAPSE = 3  # one or two may be values that could not move yet
FIX_RESIDUE = 0.5  # of the former growth. Resident memory is too noisy for less
PILE_SPREAD = 1.5  # times the growth expected since the last round
WORTH_ANY_PAUSE = 64 * MIB  # a fix runs for this much whatever the budget

# The limit
WARM_UP_STEPS = 2  # they allocate gradients and optimizer state
SMALLEST_RISE = MIB  # below it, a new high is the allocator's noise
SPARE = 16 * MIB  # for the stop itself
HIGHS_FOLLOWED = 6  # enough for a median
REACH = 8  # times what it has gained so far: how far an unconfirmed climb is believed to go
NEXT_EPOCH = 1.25  # times the last one's gain. A restart inside an epoch changes the weights
STATE_PER_PARAMETER = 2  # Adam's, assumed until there is a first step
COPIES_PER_SAVE = 2  # a save serialises everything into a buffer that grows by copying

# When to walk
OPENING = 2  # epochs, fits or passes: the fewest that can be compared
LOOKS_INTO_A_PASS = (1 / 10, 1 / 5)  # two, to see it gain twice, and within the first quarter
LOOK_FACTOR = 8  # between the looks into a first pass of unknown length
CALM_RISE = 1 / 2  # of the gain so far: walks get rarer as memory climbs
WATCHFUL_RISE = 1 / 8  # the same while there is a suspect
SURVEYED_PASSES = 4  # waste of each epoch shows by the third, and the first is warm-up
WIDE_SURVEY = 64  # batches, to compare with a hungry last one: with accumulation, few take a step
SEARCH_LEAD = 2  # rises before a verdict, since a search of the heap takes up to three walks
SEARCHES_TO_GIVE_UP = 5  # that did not get through the libraries
RISES_TO_BE_SURE = 3  # of a holder's phase
MOST_LOOKS = 16  # for it, in case it has stopped. The next walk that sees a rise asks again

# Explaining native growth
TRACED_BATCHES = 64  # tracing can double a step's time
TRACED_SECONDS = 20.0  # after which a trace ends with its batch, and at three times that at once
BATCHES_FOR_BASELINE = 4  # left in the pass: one for it, and enough more to stand out from it
EPOCHS_TRACED = 2  # at most, since a leak may skip one. Reading a trace takes seconds
ROOM_FOR_SYMBOLS = 1024 * MIB  # naming native functions took 245 MiB with torch alone loaded
ROOM_FOR_TRACE = 128 * MIB  # memray's tables, and the process that reads them
SHAPES_SAMPLED = 12  # batches
SHAPES_THAT_VARY = 3  # two are any loader's, with its last batch
COUNT_RISES = 3  # of threads, children or descriptors. Libraries start their pools late

# When to read the counters
CALM_SECONDS = 1.0  # between readings, while nothing grows
LONGEST_REST = 3.0  # seconds on glimpses alone, in which other processes may take the room
READINGS_BEFORE_LIMIT = 16  # so that several rises are seen in time
SUDDEN_LEAK = 64 * MIB  # per step. A leak this fast may begin after any calm
LONGEST_DOZE = 256  # epochs left unread. Beyond that, a reading is a small part of their cost
EPOCHS_ALWAYS_READ = 12  # of a calm, so that a short run has a sample for each of its epochs
DOZE_PER_CALM = 2  # times the calm so far, so that a change is seen in proportion to the run
MOST_UNGLIMPSED = 16  # epochs in a row. A glimpse costs as much as four unread ones
STRIDE_GROWTH = 4  # from one reading to the next, at most: a calm must have lasted to be trusted
CALM_STRIDE = 8  # the fewest batches between readings while nothing grows, however little room
BATCHES_BETWEEN_AGREEMENTS = 8  # of ranks, on whether to halt: each is a collective
WORKERS_REST = 2  # times the steps so far, until flat workers are read again in a first pass
WALKS_IN_A_WORKER = 4  # each holds up its next batch, and the first that finds growth mostly tells
SEARCHES_FOR_LOADERS = 12  # each reads the whole heap, and workers may be new in every epoch
SHARED_DISCOUNT = 8  # batches from workers come and go, and must not look like a climb

# Shares of ``overhead``. What is spent on anything counts against each
READING_SHARE = 0.025  # for the readings inside a pass; judging one costs as much again
CALM_SHARE = 0.1  # beyond it, a calm run dozes
OPTIONAL_SHARE = 0.5  # for work that no verdict needs, which leaves room for the work that one does
FIX_SHARE = 1.0  # for further rounds of a fix, which the user has asked for

# How much is remembered
WINDOWS_KEPT = 64  # of each kind
WALKS_KEPT = 48
MOST_FINDINGS = 64
MOST_ROUTES = 8  # of one cause, to be probed
MOST_CLUES = 1024


def explains(part: float, whole: float) -> bool:
    return part >= _SHARE_THAT_EXPLAINS * whole


def is_room_short(headroom: float, size: float) -> bool:
    """Whether this much memory matters against the room that is left."""
    return headroom < _SHORT_ROOM * size


@dataclass(frozen=True)
class Thresholds:
    """Those that follow from the user's settings."""

    patience: int = 5
    min_growth: int = 256 * KIB
    ignore: tuple[str, ...] = ()

    @property
    def named_floor(self) -> int:
        """Growth per window that counts, for a holder with a name."""
        return max(1, self.min_growth)

    @property
    def part_floor(self) -> int:
        """The same for one of many holders that may add up, such as a buffer in each layer."""
        return max(1, self.min_growth // 256)

    @property
    def unnamed_floor(self) -> int:
        """The same for the counters, which also see the libraries' own small change."""
        return max(128 * KIB, 3 * self.min_growth)

    @property
    def resident_floor(self) -> int:
        """The same for resident memory, which creeps by megabytes in healthy runs."""
        return max(8 * MIB, 32 * self.min_growth)

    @property
    def notable(self) -> int:
        """A total worth mentioning: slow growth, or graphs that are kept for an epoch."""
        return max(MIB, 16 * self.min_growth)

    @property
    def substantial(self) -> int:
        """A total that confirms slow growth, makes a spike, and earns a walk inside a pass."""
        return 4 * self.notable

    @property
    def rise_per_reading(self) -> int:
        """Inside a pass, so that no substantial rise falls between two of them."""
        return self.substantial // 2

    @property
    def garbage_floor(self) -> int:
        """Less than this is not even a note: any program that builds a figure has some."""
        return 2 * self.notable

    @property
    def garbage_to_warn(self) -> int:
        """Python does collect it in the end, so it must be large to matter."""
        return 4 * self.substantial

    @property
    def batch_noise(self) -> float:
        """How much noisier the counters are between batches than between epochs."""
        return max(1.0, self.substantial / 2 / self.unnamed_floor)
