"""Sizes and durations, as people read them."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
MINUTE = 60  # seconds


def format_bytes(size: float) -> str:
    """``4194304`` reads ``4.0 MiB``."""
    if abs(size) < KIB:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        size /= KIB
        if abs(round(size, 1)) < KIB:
            break
    return f"{size:,.1f} {unit}"


def format_duration(seconds: float) -> str:
    """A rough duration: a forecast has no use for more digits."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(1, seconds):.0f} s"


def format_shape(shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def counted(number: int, noun: str) -> str:
    """``1 tensor``, ``1,200 tensors``, ``2 entries``."""
    if number == 1:
        return f"1 {noun}"
    if noun.endswith("y") and noun[-2] not in "aeiou":
        return f"{number:,} {noun[:-1]}ies"
    return f"{number:,} {noun}s"
