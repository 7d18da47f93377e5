"""Every tuned number behind a verdict or its timing, each with its reason."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.records.units import GIB, KIB, MIB

# How often a thing must be seen
SUSPICION = 2  # times. Once is any late allocation, or warm-up
TRUST = 3  # times. Twice happens by chance, and three make a median
RECENT = 10  # the latest rises or looks, which give a rate that follows a change
KEPT = 64  # windows, walks, findings, remarks and cells that are remembered
CALL_SITES = 32  # whose histories are kept. Each may take megabytes

# When two figures agree
SHARE_THAT_EXPLAINS = 1 / 3  # samples, partial scans and estimates can each be off by this much
UNEVENNESS = 5  # how far from the present pace a rise of the same cause may lie
STANDS_OUT = 2  # a rise must be this many times what the series keeps taking back
KEEPS_PACE = 0.75  # of the last pass's rate. A cache under any sampler with replacement gets 0.6
LEEWAY = 0.1  # beyond a bound: a cap is checked after the store, and sizes are sampled
INTO_A_PASS = 1 / 5  # by when a holder has shown its pace again, within the promised quarter

# When memory matters against the room
SHORT_ROOM = 4  # room is short if it is under this many times the memory in question
REACH = 8  # times what it has gained so far: how far an unconfirmed climb is believed to go
SLACK_THREAT = 20  # times ``patience``: the windows within which a limit makes slack a danger

SMALLEST_HOLDER = 64 * KIB  # that is listed. Any program has thousands below it

# Garbage and libraries
VISIBLE_IN_LIBRARY = 4 * KIB  # libraries are full of tiny registries that grow
LIGHT_OBJECT = KIB  # the collector counts objects, so it soon comes for garbage this small
COUNTED_PER_DEAD_OBJECT = 112  # bytes: to the counters, itself and one string or number of its own

FIX_RESIDUE = 0.5  # of the former growth. Resident memory is too noisy for less

# The limit
SPARE = 16 * MIB  # for the stop itself
BLOCKS_PER_STEP = 3  # at least. A step's largest block lives beside its result and its gradient
NEXT_EPOCH = 1.25  # times the last one's gain. A restart inside an epoch changes the weights
BATCHES_BETWEEN_AGREEMENTS = 8  # of ranks, on whether to halt: each is a collective

# Watching single batches
WATCHED_BATCHES = 64  # in a row. Tracing can double their time; with accumulation few take a step
TRACED_SECONDS = 20.0  # after which a trace ends with its batch

# When to read and to walk
TICK = 1.0  # seconds between readings inside a pass, while nothing calls for one sooner
LOOKS_PER_SECOND = 10  # outside a fit, where no hook says when to look
SUDDEN_LEAK = 64 * MIB  # per step, which may begin after any calm
FASTEST_WRITE = 8 * GIB  # per second: one process gets no fresh pages from the kernel faster
RISE_PER_WALK = 1 / 8  # of the gain so far, so that walks get rarer as memory climbs

# Cost
OPENING_SECONDS = 0.5  # free to spend. The rest of the promised second is imports and first walks
CREDIT_SECONDS = 2.0  # more while a verdict is in the making: a leaking run is promised three
SHARE_SAVED = 1 / 2  # of ``overhead`` refills that; the rest is for what is done all the same
SHARE_OF_A_TASK = 1 / 32  # of ``overhead``, for each kind of reading once nothing is saved up
SHARE_ON_CREDIT = 1 / 4  # the same while a verdict is in the making
HOOK_SECONDS = 15e-6  # for each batch, with cold caches. Timing them would cost as much again

# Floors, as multiples of ``min_growth``
_PART = 1 / 256  # hundreds of small holders may add up, such as a buffer in each layer
_UNNAMED = 3  # malloc's counters also see the libraries' own small change
_RESIDENT = 32  # resident memory creeps by megabytes in healthy runs
NOTABLE = 16  # times any floor: a total that is worth mentioning, however slowly it came


def explains(part: float, whole: float) -> bool:
    return part >= SHARE_THAT_EXPLAINS * whole


def is_room_short(headroom: float, size: float) -> bool:
    """Whether this much memory matters against the room that is left."""
    return headroom < SHORT_ROOM * size


@dataclass(frozen=True)
class Rules:
    """The user's settings, and the sizes that follow from them."""

    patience: int = 5
    min_growth: int = 256 * KIB
    ignore: tuple[str, ...] = ()

    @property
    def named_floor(self) -> float:
        """A rise that counts, for a holder with a name."""
        return max(1, self.min_growth)

    @property
    def part_floor(self) -> float:
        """The same for one of many holders that may add up."""
        return max(1, _PART * self.min_growth)

    @property
    def unnamed_floor(self) -> float:
        """The same for malloc's counters, between like moments."""
        return max(Rules.min_growth / 2, _UNNAMED * self.min_growth)

    @property
    def resident_floor(self) -> float:
        """The same for resident memory, and for any counter between batches."""
        return _RESIDENT * max(Rules.min_growth, self.min_growth)

    @property
    def notable(self) -> float:
        """A total worth mentioning, such as graphs that are kept for an epoch."""
        return max(MIB, NOTABLE * self.min_growth)

    @property
    def substantial(self) -> float:
        """A total that confirms slow growth, makes a spike, and earns a walk inside a pass."""
        return SHORT_ROOM * self.notable

    @property
    def large(self) -> float:
        """A total that matters even where Python or a fix would free it in the end."""
        return SHORT_ROOM * self.substantial
