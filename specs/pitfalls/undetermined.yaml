# The data determine f[0] and the sum f[1] + f[2], but not the two terms of that sum. ML gives both an infinite std,
# fails the check `unique` and exits with 3. A proper prior would make the estimate unique.
title: "ML with unknowns that are not identifiable"

data: [3.1, 5.0, 7.9]
forward:
  type: matrix
  matrix: [[1, 0, 0],
           [0, 1, 1],
           [1, 1, 1]]
noise: {type: gaussian, std: 0.1}

derived:
  both: f[1] + f[2]

estimator: ML
