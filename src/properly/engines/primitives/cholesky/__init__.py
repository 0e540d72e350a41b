"""The squared Mahalanobis distance and the log determinant, for a batch of covariance matrices.

The distance is NaN unless the matrix is finite, symmetric and positive definite, the mean is finite
and the observation has no NaN. Where the distance is not finite, the log determinant and all
gradients are 0.
"""
