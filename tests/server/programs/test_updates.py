"""An update in place gives what Python gives, or an error."""

import numpy as np
import pytest

import tensorloft


def halve_each(trees):
    tree = trees[0]
    for w in tree.values():
        w *= 0.5
    return tree


def halve_and_stack(trees):
    ws = [tree["w"] + 1 for tree in trees]
    for w in ws:
        w *= 0.5
    return np.stack(ws)


def halve_and_index(trees):
    for tree in trees:
        w = tree["w"]
        w *= 0.5
    return trees[1]["w"][0]


def average(trees):
    total = trees[0]["w"]
    for tree in trees[1:]:
        total += tree["w"]
    return total / len(trees)


@pytest.fixture
def trees(loft):
    return [loft.save("t", {"w": np.float32([n, 2 * n])}) for n in (1, 3)]


@pytest.mark.parametrize("function", [halve_each, halve_and_stack, halve_and_index])
def test_the_old_values_of_an_updated_array_are_never_given(loft, trees, function):
    with pytest.raises(tensorloft.ProgramError, match="in place"):
        loft.compute(function, {"trees": trees})


def test_an_update_is_fine_if_the_old_values_are_not_read_again(loft, trees):
    assert loft.compute(average, {"trees": trees}).value.tolist() == [2, 4]
    batch = tensorloft.Batch([trees, trees[::-1]] * 3)
    assert [each.tolist() for each in loft.compute(average, {"trees": batch}).value] == [[2, 4]] * 6
