//! Small symmetric positive-definite systems. Mirrors `solve` in `kernels/whiten/solve.cuh`.

/// Solves `n` equations given as rows of `n + 1` numbers, the right-hand side last.
///
/// Gauss-Jordan elimination needs no pivoting on such systems. A singular one gives `None`.
pub fn solve(rows: &mut [f64], n: usize) -> Option<Vec<f64>> {
    let stride = n + 1;
    let mut pivot = vec![0.0; stride];
    for step in 0..n {
        pivot.copy_from_slice(&rows[step * stride..][..stride]);
        if pivot[step] <= 0.0 {
            return None;
        }
        for (_, row) in rows.chunks_exact_mut(stride).enumerate().filter(|(index, _)| *index != step) {
            let factor = row[step] / pivot[step];
            for (value, above) in row[step + 1..].iter_mut().zip(&pivot[step + 1..]) {
                *value -= factor * above;
            }
        }
    }
    let solution: Vec<f64> =
        (0..n).map(|index| rows[index * stride + n] / rows[index * stride + index]).collect();
    solution.iter().all(|value| value.is_finite()).then_some(solution)
}

#[cfg(test)]
mod tests {
    use super::solve;

    #[test]
    fn solves_a_system_and_refuses_a_singular_one() {
        let solution = solve(&mut [4.0, 1.0, 0.0, 2.0, 1.0, 3.0, 1.0, -2.0, 0.0, 1.0, 2.0, 4.0], 3).unwrap();
        for (found, expected) in solution.iter().zip([1.0, -2.0, 3.0]) {
            assert!((found - expected).abs() < 1e-12, "{solution:?}");
        }
        assert_eq!(solve(&mut [1.0, 1.0, 1.0, 1.0, 1.0, 2.0], 2), None);
    }
}
