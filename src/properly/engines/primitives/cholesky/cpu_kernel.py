"""Generates a kernel for Cholesky factorisation and triangular solve, one matrix per SIMD lane.

With covariance Σ = L Lᵀ and errors e = observed - loc, the whitened errors are z = L⁻¹ e, the
distance is zᵀz, and the log determinant is 2 Σᵢ log Lᵢᵢ. Gradients use p = L⁻ᵀ z = Σ⁻¹ e.
"""

import functools
import math
from collections.abc import Callable, Iterator

from properly.engines.cpu import simd, special
from properly.engines.cpu.plans import Layout
from properly.engines.cpu.simd import Index, Value
from properly.engines.cpu.tiles import ScratchRows, TileView, iterate_row_groups
from properly.engines.primitives.cholesky import reference

type Arrays = dict[str, simd.Array]


def _make_true_mask() -> Value:
    return simd.as_vector(0).equals(0)


class _MatrixTile:
    """Generates code for one matrix per SIMD lane. Results for invalid matrices are masked."""

    def __init__(self, is_factor: bool, layouts: dict[str, Layout], arrays: Arrays) -> None:
        self._is_factor, self._layouts = is_factor, layouts
        self._arrays, self._scratch = arrays, arrays["scratch"]
        self.first_case = simd.as_index(0)
        self._size = size = arrays["matrix"].shape[1]
        # Rows `size` and `size + 1` of the two scratch matrices hold the next four vectors.
        self._reciprocals = self._get_factor_row(size)
        # The standard deviations: square roots of the absolute diagonal of the input matrix.
        self._deviations = self._get_factor_row(size + 1)
        self._whitened_errors = self._get_inverse_row(size)
        self._precision_errors = self._get_inverse_row(size + 1)
        self._is_valid = simd.Variable(_make_true_mask())
        self._log_determinant = simd.Variable(simd.as_vector(0))

    def _get_factor_row(self, row: Index) -> ScratchRows:
        return ScratchRows(self._scratch.address + row * self._scratch.strides[1])

    def _get_inverse_row(self, row: Index) -> ScratchRows:
        return ScratchRows(self._get_factor_row(row).address + self._scratch.strides[0])

    def _get_view(self, name: str, row: Index = 0) -> TileView:
        address, _, strides = self._arrays[name]
        start = address + self.first_case * strides[0] + row * strides[1]
        return TileView(start, self._layouts[name], (strides[0], strides[2]))

    def _iterate_rows_reversed(self, lowest: Index = 0) -> Iterator[Value]:
        for index in simd.loop_range(lowest, self._size):
            yield self._size - 1 - index + lowest

    def _load_matrix(self) -> None:
        """Copy the matrix to scratch. Check that it is symmetric, or triangular if `is_factor`."""
        for row in simd.loop_range(0, self._size):
            view, lower = self._get_view("matrix", row), self._get_factor_row(row)
            for first, count in iterate_row_groups(self._size, group_size=4):
                for offset, value in enumerate(view.read_rows(first, count)):
                    lower[first + offset] = value
            deviation = self._deviations[row] = simd.sqrt(abs(lower[row]))
            for column in simd.loop_range(0, row):
                below, above = lower[column], self._get_factor_row(column)[row]
                if self._is_factor:
                    self._is_valid.value &= simd.isfinite(below) & above.equals(0)
                else:
                    tolerance = reference.SYMMETRY_TOLERANCE * deviation * self._deviations[column]
                    self._is_valid.value &= abs(below - above) <= tolerance
                    lower[column] = 0.5 * below + 0.5 * above

    def factorise_matrix(self) -> None:
        """Factorise the covariance as L Lᵀ: store L below the diagonal, 1 / Lᵢᵢ and log det."""
        self._is_valid.value, self._log_determinant.value = _make_true_mask(), simd.as_vector(0)
        self._load_matrix()
        bits = 8 * simd.get_target().itemsize
        min_relative_pivot = simd.from_index(self._size) * reference.get_min_relative_pivot(1, bits)
        # Reuse the storage of `_precision_errors`, which only `write_gradients` fills and reads.
        pivot_column = self._precision_errors
        for step in simd.loop_range(0, self._size):
            pivot, deviation = self._get_factor_row(step)[step], self._deviations[step]
            min_pivot = 0 if self._is_factor else min_relative_pivot * deviation * deviation
            self._is_valid.value &= (pivot > min_pivot) & (pivot < math.inf)
            diagonal = pivot if self._is_factor else simd.sqrt(pivot)
            reciprocal = self._reciprocals[step] = 1 / diagonal
            self._log_determinant.value += 2 * special.log(diagonal)
            if self._is_factor:
                continue
            for row in simd.loop_range(step + 1, self._size):
                lower = self._get_factor_row(row)
                entry = lower[step] = pivot_column[row] = lower[step] * reciprocal
                for column in simd.loop_range(step + 1, row + 1):
                    lower[column] -= entry * pivot_column[column]

    def invert_matrix(self) -> None:
        """Invert the covariance Σ = L Lᵀ, by back substitution in Lᵀ Σ⁻¹ = L⁻¹ and symmetry."""
        for row in self._iterate_rows_reversed():
            for column in self._iterate_rows_reversed(row):
                is_diagonal = simd.from_index(column - row).equals(0)
                total = simd.Variable(simd.where(is_diagonal, self._reciprocals[row], 0))
                for k in simd.loop_range(row + 1, self._size):
                    total.value -= self._get_factor_row(k)[row] * self._get_inverse_row(column)[k]
                entry = total.value * self._reciprocals[row]
                self._get_inverse_row(row)[column] = self._get_inverse_row(column)[row] = entry

    def compute_distance(self) -> Value:
        """Return the squared Mahalanobis distance zᵀz, or NaN for invalid input.

        z solves L z = observed - loc, where L is the Cholesky factor of the covariance.
        """
        is_defined, total = simd.Variable(self._is_valid.value), simd.Variable(simd.as_vector(0))
        for first, count in iterate_row_groups(self._size, group_size=4):
            observed = self._get_view("observed").read_rows(first, count)
            loc = self._get_view("loc").read_rows(first, count)
            for offset in range(count):
                is_defined.value &= ~simd.isnan(observed[offset]) & simd.isfinite(loc[offset])
                self._whitened_errors[first + offset] = observed[offset] - loc[offset]
        for row in simd.loop_range(0, self._size):
            residual = simd.Variable(self._whitened_errors[row])
            for column in simd.loop_range(0, row):
                residual.value -= self._get_factor_row(row)[column] * self._whitened_errors[column]
            whitened = self._whitened_errors[row] = residual.value * self._reciprocals[row]
            total.value += whitened * whitened
        return simd.where(is_defined.value, simd.minimum(total.value, math.inf), math.nan)

    def write_results(self, distance: Value) -> None:
        """Store the distance, and the log determinant or 0 where the distance is not finite."""
        self._get_view("distance").write_rows(0, [distance])
        log_determinant = simd.where(distance < math.inf, self._log_determinant.value, 0)
        self._get_view("log_determinant").write_rows(0, [log_determinant])

    def write_gradients(self, distance: Value) -> None:
        """Store each gradient that has an output array, or 0 where the distance is not finite."""
        [distance_grad], [determinant_grad] = (
            self._get_view(name).read_rows(0, 1)
            for name in ("distance_grad", "log_determinant_grad")
        )
        z, p = self._whitened_errors, self._precision_errors
        for row in self._iterate_rows_reversed():
            residual = simd.Variable(z[row])
            for k in simd.loop_range(row + 1, self._size):
                residual.value -= self._get_factor_row(k)[row] * p[k]
            p[row] = residual.value * self._reciprocals[row]

        def write_row(name: str, row: Index, get_entry: Callable[[Index], Value]) -> None:
            for first, count in iterate_row_groups(self._size, group_size=4):
                entries = [
                    simd.where(distance < math.inf, get_entry(first + offset), 0)
                    for offset in range(count)
                ]
                self._get_view(name, row).write_rows(first, entries)

        def compute_matrix_gradient(row: Value, column: Index) -> Value:
            # For covariance Σ = L Lᵀ, z = L⁻¹ (observed - loc) and p = L⁻ᵀ z: ∂distance/∂Σ = -p pᵀ
            # and ∂log_determinant/∂Σ = Σ⁻¹. If the input is the factor L, ∂distance/∂L = -2 tril(p
            # zᵀ) and ∂log_determinant/∂L = 2 diag(1 / Lᵢᵢ).
            scaled_p = distance_grad * p[row]
            if not self._is_factor:
                return determinant_grad * self._get_inverse_row(row)[column] - scaled_p * p[column]
            offset = simd.from_index(row - column)
            diagonal = simd.where(offset.equals(0), determinant_grad * self._reciprocals[row], 0)
            return simd.where(offset < 0, 0, 2 * (diagonal - scaled_p * z[column]))

        if "observed_gradient" in self._arrays:
            write_row("observed_gradient", 0, lambda index: p[index] * distance_grad * 2)
        if "loc_gradient" in self._arrays:
            write_row("loc_gradient", 0, lambda index: p[index] * distance_grad * -2)
        if "matrix_gradient" in self._arrays:
            for row in simd.loop_range(0, self._size):
                write_row("matrix_gradient", row, functools.partial(compute_matrix_gradient, row))


def emit_kernel(is_factor: bool, layouts: dict[str, Layout], **arrays: simd.Array) -> None:
    """Generate a kernel for the Mahalanobis distance and the covariance's log determinant.

    If `arrays` has "distance_grad", the kernel computes their gradients instead.
    """
    tile, case_count = _MatrixTile(is_factor, layouts, arrays), arrays["matrix"].shape[0]
    lanes, is_shared = simd.get_target().lanes, layouts["matrix"] is Layout.SHARED
    write_outputs = tile.write_gradients if "distance_grad" in arrays else tile.write_results
    for first in simd.loop_range(0, case_count, lanes):
        tile.first_case = simd.minimum(first, case_count - lanes)
        # If all batch elements share one matrix, factorise it only in the first iteration.
        with simd.when(first < (1 if is_shared else case_count)):
            tile.factorise_matrix()
            if "matrix_gradient" in arrays and not is_factor:
                tile.invert_matrix()
        write_outputs(tile.compute_distance())
