import app


def test_wait(benchmark):
    benchmark(app.wait)
