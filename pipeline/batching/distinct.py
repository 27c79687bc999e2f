"""`batching.distinct`: batches in which no value comes twice."""

import numpy as np


def distinct_groups(values: np.ndarray, order: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """A batch number for each row, from [rows, fields] fingerprints. One field's value is not repeated in another.

    In their `order`, rows go to the first batch that has room, and that comes after all those with their values.
    `capacities` says for each row how many rows its batch may have.
    """
    numbers = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    groups, first_free = np.zeros(len(values), np.int64), [0] * (int(numbers.max()) + 1)
    sizes, limits, first_open = [0], [len(values)], 0
    for row, own, capacity in zip(order.tolist(), numbers[order].tolist(), capacities[order].tolist(), strict=True):
        group = max(first_open, *(first_free[number] for number in own))
        while sizes[group] >= min(limits[group], max(capacity, 1)):
            first_open += group == first_open
            group += 1
        groups[row], sizes[group], limits[group] = group, sizes[group] + 1, min(limits[group], capacity)
        if group == len(sizes) - 1:  # The last one is always empty.
            sizes.append(0)
            limits.append(len(values))
        for number in own:
            first_free[number] = group + 1
    return groups
