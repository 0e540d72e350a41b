"""The `fair` option, which blends an ensemble's unbiased (fair) and empirical scores."""

from properly.arrays.validation import as_number


def resolve_fair_fraction(fair: bool | float | None, *, weighted: bool) -> float:
    """Validate `fair`, and return the weight, from 0 to 1, of an ensemble's unbiased score.

    The score of the members' empirical distribution has the remaining weight. `fair=None` gives 1,
    or raises a ValueError if the members are `weighted`.
    """
    if fair is None:
        if weighted:
            raise ValueError(
                "with member weights, fair must be stated: pass fair=False for learned or "
                "importance weights, or fair=True for weights that do not depend on the draws"
            )
        return 1.0
    description = "True, False or a Python number from 0 to 1"
    return as_number(fair, "fair", lambda value: 0 <= value <= 1, description)
