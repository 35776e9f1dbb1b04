"""A colour for each class of a mask, or each type of entity."""

import colorsys

# Easy to tell apart. None is the yellow that marks a dispute.
_FIRST = "4363d8 e6194b 3cb44b 911eb4 f58231 42d4f4 f032e6 9a6324 469990 fabed4 000075 808000 aaffc3 800000 dcbeff"
_GOLDEN = 0.618034


def colour(number: int) -> str:
    """As ``#rrggbb``. After the first few, hues are spread by the golden ratio."""
    if number < len(first := _FIRST.split()):
        return f"#{first[number]}"
    shades = colorsys.hls_to_rgb(number * _GOLDEN % 1, (0.35, 0.5, 0.7)[number % 3], 0.75)
    return "#" + bytes(round(255 * shade) for shade in shades).hex()
