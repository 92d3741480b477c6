import pytest
import service


def test_embed(benchmark):
    embedding = benchmark(service.embed, "Where is the nearest station?")
    assert embedding @ embedding == pytest.approx(1, abs=1e-5)
