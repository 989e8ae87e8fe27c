"""Infers the floating-point type of raw bytes, which a TSV of features does not record."""

import numpy as np
from jaxtyping import Int

# Bounds on `_measure_alternation`. Between them the type is ambiguous.
MAX_WHOLE_VALUE_ALTERNATION = 0.3
MIN_SPLIT_VALUE_ALTERNATION = 0.6
MAX_MAGNITUDE = 1e18
MAX_IMPLAUSIBLE_FRACTION = 0.01


def infer_dtype(content: bytes) -> str | None:
    """Return "float16", "float32" or "float64" for the little-endian values in `content`, or None if ambiguous.

    Read as a type of half their size, values split into a low word of mantissa bits and a high word with the exponent.
    Words at even and odd indices then have different distributions, which adjacent features do not.
    """
    content = content[: len(content) // 8 * 8]
    if not content.strip(b"\0"):
        return "float32"  # Zeros are the same in every type, and this is the format's standard.
    fits_float32 = _has_plausible_magnitudes(content, "<f4")
    float32_alternation = _measure_alternation(content, np.finfo("f4"))
    if float32_alternation >= MIN_SPLIT_VALUE_ALTERNATION and _has_plausible_magnitudes(content, "<f8"):
        has_low_words = np.frombuffer(content, "<u4")[0::2].any()
        return None if fits_float32 and has_low_words else "float64"
    alternation = _measure_alternation(content, np.finfo("f2"))
    if alternation >= MIN_SPLIT_VALUE_ALTERNATION and fits_float32:
        return "float32"
    return "float16" if alternation <= MAX_WHOLE_VALUE_ALTERNATION else None


def _has_plausible_magnitudes(content: bytes, dtype: str) -> bool:
    """Return whether nearly all nonzero values are of a size that features have. NaN is reported elsewhere."""
    values = np.frombuffer(content, dtype)
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(values[values != 0])
        is_implausible = (magnitudes < 1 / MAX_MAGNITUDE) | ((magnitudes > MAX_MAGNITUDE) & np.isfinite(magnitudes))
    return bool(is_implausible.sum() <= MAX_IMPLAUSIBLE_FRACTION * len(magnitudes))


def _measure_alternation(content: bytes, word_type: np.finfo) -> float:
    """Return the distance in [0, 1] between the exponent histograms of the words at even and at odd indices."""
    words = np.frombuffer(content, f"<u{word_type.bits // 8}")
    even_counts = _count_exponents(words[0::2], word_type)
    odd_counts = _count_exponents(words[1::2], word_type)
    return float(np.abs(even_counts - odd_counts).sum() / (even_counts + odd_counts).sum())


def _count_exponents(words: Int[np.ndarray, " word"], word_type: np.finfo) -> Int[np.ndarray, " exponent"]:
    """Count the nonzero words per exponent. The zeros of sparse features are the same in every type."""
    exponent_count = 1 << word_type.nexp
    return np.bincount((words[words != 0] >> word_type.nmant) % exponent_count, minlength=exponent_count)
