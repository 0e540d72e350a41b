"""Scores that sum a function of S over all pairs of points. S is a sum over the coordinates.

In the table, d is the difference between the two points in one coordinate, and h is the bandwidth:

| Score     | Points                  | Coordinates             | Term of S  | Pair's value      |
| Energy    | members and observation | variables               | d²         | S^(beta/2)        |
| Gaussian  | members and observation | variables               | d²         | 1 - exp(-S / 2h²) |
| Variogram | variables               | members and observation | w abs(d)^p | S²                |

In the variogram score, w is a member's normalised weight, or -1 for the observation.
"""
