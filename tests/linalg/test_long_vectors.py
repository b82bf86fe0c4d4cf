"""Sums over the weights of a large model keep float32's precision."""

import pytest
import torch

from basinscope.linalg.symmetric import inner_products, norm


def test_sums_over_many_entries_do_not_drift():
    vector = torch.randn(20_000_000, generator=torch.Generator().manual_seed(0))
    exact = float(vector.double().square().sum())
    assert norm(vector) ** 2 == pytest.approx(exact, rel=1e-6)
    assert float(inner_products(vector[None], vector)) == pytest.approx(exact, rel=1e-4)
