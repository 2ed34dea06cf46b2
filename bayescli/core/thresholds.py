"""Size thresholds and cost constants that several packages share."""

# In elements. Up to this size, random starts find the modes and independent proposals usually beat gradient-based
# ones. Above it, a proposal for all elements at once is seldom accepted.
MAX_LOW_DIMENSIONAL_SIZE = 12
# In elements. Up to this size, a Jacobian may be computed with one Jacobian-vector product for each column.
MAX_COLUMNWISE_JACOBIAN_SIZE = 12
# The number of entries of a dense matrix that BLAS multiplies in one nanosecond, in a batch.
DENSE_ENTRIES_PER_NS = 30
