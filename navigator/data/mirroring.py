"""The horizontal flip of an instruction, for the navigator and the speaker: when it is valid, and what it swaps."""

import re

OPPOSITE_SIDES = {"left": "right", "right": "left"}
SIDE_SUFFIXES = "most|hand|side|ward"
SIDE_PREFIX = re.compile(rf"^(?:left|right)(?=$|{SIDE_SUFFIXES})")
# After these words, "right" is a direction.
WORDS_BEFORE_SIDE = (
    "turn|turns|turning|turned|veer|veering|bear|curve|curves|pivot|a|an|the|your|our|its|his|her|their|another|"
    "slight|slightly|hard|sharp|quick|immediate|far|farthest|furthest|extreme|first|second|third|last|next|"
    "top|bottom|upper|lower|make|take"
)
# Before these words, "right" may mean "exactly".
WORDS_AFTER_INTENSIFIER = (
    "about|above|across|after|against|ahead|along|alongside|around|as|at|away|back|before|behind|below|beneath|"
    "beside|between|beyond|by|down|from|here|in|infront|inside|into|near|next|now|off|on|onto|opposite|out|outdoors|"
    "outside|over|passed|past|there|through|to|toward|towards|under|underneath|up|when|where"
)
UNMIRRORABLE_PATTERN = re.compile(
    "|".join(
        [
            # stop right next to, go right past
            rf"\b(?!(?:{WORDS_BEFORE_SIDE})\W)\w+\W+right\W+(?:{WORDS_AFTER_INTENSIFIER})\b",
            rf"^\W*right\W+(?:{WORDS_AFTER_INTENSIFIER})\b",
            r"\b(?:all|that'?s) right\b",
            r"\b(?:you|just|have|has|had|ve|be|been|was|were|already)\W+left\b",  # the room that you just left
            rf"\b(?:left|right)(?!\b|{SIDE_SUFFIXES})",  # two rights, leftovers
            # The navigator swaps tokens, and BERT finds no token "left" or "right" in these words.
            rf"\b(?:{WORDS_BEFORE_SIDE}|go|walk|head|to|on|then|and)(?:left|right)|\brightside",  # turnleft, aright
            r"clockwise|\bo\W*clock|\b(?:north|south)?(?:east|west)\b",
        ]
    )
)


def can_mirror(instruction: str) -> bool:
    """Return whether swapping "left" and "right" makes `instruction` describe the horizontally flipped route."""
    return not UNMIRRORABLE_PATTERN.search(instruction.lower())


def mirror_word(word: str) -> str:
    """Return the lower-case `word` with its side swapped, as "rightmost" for "leftmost". Other words are unchanged."""
    return SIDE_PREFIX.sub(lambda match: OPPOSITE_SIDES[match[0]], word)
